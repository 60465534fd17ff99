"""The example on a real table shows what the manual says it does."""

import runpy
from pathlib import Path

import pytest


@pytest.mark.slow
def test_adversarial_training_raises_robust_accuracy_on_a_real_table():
    plain, adversarial = runpy.run_path(str(Path(__file__).parents[2] / "examples/table.py"))["compare"]().values()
    assert min(plain["clean"], adversarial["clean"]) > 0.9
    assert adversarial["robust"] > plain["robust"] + 0.1
