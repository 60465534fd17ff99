"""Each public training callback has a test of its defaults in this folder."""

import pkgutil
from importlib import import_module

from lightning_robust.callbacks import TrainingCallback
from tests.contracts import defaults
from tests.contracts.defaults.ordinary import SHOWN
from tests.contracts.test_every_class_has_a_row import public_classes


def test_no_training_callback_lacks_a_test_of_its_defaults():
    for module in pkgutil.iter_modules(defaults.__path__):
        import_module(f"{defaults.__name__}.{module.name}")
    assert [kind.__name__ for kind in public_classes(TrainingCallback) if kind not in SHOWN] == []
