"""That the study of LOTOS runs and reports, on a few digits."""

import sys

import pytest
from torch import nn

from benchmarks import lotos_transfer
from tests.contracts.defaults.ordinary import digits


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::lightning_robust.RobustnessWarning")
def test_both_tables_have_a_row_for_each_method(monkeypatch, tmp_path, capsys):
    x, y = digits()[0]
    x = nn.functional.interpolate(x, 28)
    monkeypatch.setattr(lotos_transfer, "CACHE", tmp_path)
    monkeypatch.setattr(lotos_transfer, "fashion", lambda split, count, device: (x[:count], y[:count]))
    sizes = "--images=128 --epochs=1 --clean-images=16 --attacked-images=8 --triage-images=2"
    monkeypatch.setattr(sys, "argv", f"study {sizes} --architectures pooled-bn --seeds 0 1 --workers=1".split())
    lotos_transfer.main()
    rows = [line.split(" | ")[0] for line in capsys.readouterr().out.splitlines() if line.startswith("| pooled-bn")]
    assert rows == 2 * ["| pooled-bn, plain", "| pooled-bn, SpectralClip", "| pooled-bn, LOTOS"]
