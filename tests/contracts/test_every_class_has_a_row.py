"""Each public callback, attack and metric has a row in rows.py, and so is held to the contracts."""

import pkgutil
from importlib import import_module

import pytest
from lightning.pytorch import Callback
from torchmetrics import Metric

import lightning_robust
from lightning_robust import Ensemble
from lightning_robust.attacks import Attack
from tests.contracts.rows import CALLBACKS, EVERY_ATTACK, METRICS, PLAIN_METRICS
from tests.support import samples, small_cnn

# These do nothing until they are subclassed.
EXEMPT_BASES = {"Attack", "RobustnessMetric", "TrainingCallback"}


def public_classes(base):
    """Those in the `__all__` of any package, since geometric exports an attack too."""
    names = [found.name for found in pkgutil.iter_modules(lightning_robust.__path__) if found.ispkg]
    packages = [lightning_robust, *(import_module(f"lightning_robust.{name}") for name in names)]
    exported = [(name, getattr(package, name)) for package in packages for name in getattr(package, "__all__", ())]
    classes = [
        value
        for name, value in exported
        if isinstance(value, type) and issubclass(value, base) and name not in EXEMPT_BASES
    ]
    assert classes, f"No package exports a {base.__name__}."
    return classes


@pytest.mark.parametrize("kind", public_classes(Callback))
def test_a_callback_has_a_row_of_its_own(kind):
    rows = [list(map(type, row.build())) for row in CALLBACKS.values()]
    assert [kind] in rows, f"Add {kind.__name__} to CALLBACKS in tests/contracts/rows.py."


@pytest.mark.parametrize("kind", public_classes(Metric))
def test_a_metric_has_a_row(kind):
    rows = [type(build()) for build in (METRICS | PLAIN_METRICS).values()]
    assert kind in rows, f"Add {kind.__name__} to METRICS in tests/contracts/rows.py."


@pytest.mark.filterwarnings("ignore:BPDA met no step")
@pytest.mark.parametrize("kind", public_classes(Attack))
def test_an_attack_has_a_row_that_runs_it(kind, monkeypatch):
    """Some rows build their attack only once they have the model."""
    assert kind.__name__ in EVERY_ATTACK, f"Add {kind.__name__} to the attacks in tests/contracts/rows.py."
    called, call = [], kind.__call__
    monkeypatch.setattr(kind, "__call__", lambda self, *arguments: called.append(self) or call(self, *arguments))
    EVERY_ATTACK[kind.__name__]()(Ensemble([small_cnn(), small_cnn()]), *samples(4))
    assert called, f"The row {kind.__name__!r} runs another attack."
