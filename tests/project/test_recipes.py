"""The benchmark of single-model recipes, on digits that are enlarged to its size."""

import pytest
from torch import nn

from benchmarks import recipes
from tests.contracts.defaults.ordinary import digits


def enlarged_digits(split, count, device="cpu"):
    x, y = digits()[split != "train"]
    return nn.functional.interpolate(x[:count], 28), y[:count]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::lightning_robust.RobustnessWarning")  # the nets are barely trained
def test_every_recipe_gets_a_row_with_its_time(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(recipes, "fashion", enlarged_digits)
    monkeypatch.setattr(recipes, "FOLDER", tmp_path)
    monkeypatch.setattr(recipes, "VALIDATION_IMAGES", 16)
    options = "--width 2 --images 64 --batch-size 16 --epochs 1 --test-images 16 --seeds 0 --workers 1 --rounds 1"
    recipes.main(options.split())
    cells = [line.split(" | ") for line in capsys.readouterr().out.splitlines() if line.startswith("| ")][1:]
    rows = {name.removeprefix("| "): [float(cell.strip(" |")) for cell in rest] for name, *rest in cells}
    assert list(rows) == list(recipes.RECIPES)
    assert all(triage <= clean and time > 0 for clean, triage, time in rows.values())
    assert rows["Plain"][2] == 1
