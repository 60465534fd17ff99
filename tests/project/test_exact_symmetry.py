"""That the study starts and reports, on a few random images."""

import pytest
import torch

from benchmarks import exact_symmetry as study


@pytest.mark.slow
def test_the_wrapped_nets_are_as_accurate_on_turned_images(monkeypatch, tmp_path, capsys):
    x, y = torch.rand(128, 1, 28, 28), torch.arange(128) % 10
    monkeypatch.setattr(study, "fashion", lambda split, count, device: (x[:count], y[:count]))
    monkeypatch.setattr(study, "CACHE", tmp_path)
    study.main(["--seeds", "0", "--workers=1", "--attacked-images=4"])
    rows = [line.split(" | ") for line in capsys.readouterr().out.splitlines() if line.startswith("| `")]
    assert len(rows) == 5
    assert all(upright == turned != "0.0" for _, upright, turned, *_ in rows[:4])
