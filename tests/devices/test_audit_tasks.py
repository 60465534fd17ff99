"""An audit beyond classification gives the CPU's report on a device."""

import pytest

from lightning_robust.audit._settings import PRESETS
from lightning_robust.core.precision import without_tf32
from lightning_robust.tasks import MultiLabel, Segmentation
from tests.devices import conditions
from tests.devices.test_audit import BRIEF, audited_on_both
from tests.tasks.test_task_of_the_step import VALUES, WITH_VOID, X, maps, vectors

condition = conditions.condition


@pytest.mark.slow
@pytest.mark.parametrize("name", ["segmentation", "regression", "multi-label"])
def test_each_task_gives_the_results_of_the_cpu(condition, name, monkeypatch):
    monkeypatch.setitem(PRESETS, "quick", BRIEF._replace(sea_steps=3, radii=(0, 1, 2)))
    net = vectors()
    model, y, task = {
        "segmentation": (maps(), WITH_VOID, Segmentation(255)),
        "regression": (net, VALUES, None),
        "multi-label": (net, (net(X) > 0).long(), MultiLabel()),
    }[name]
    with without_tf32():
        assert audited_on_both(condition, model, [(X[:2], y[:2])], 0.05, task=task).task.startswith(name)
