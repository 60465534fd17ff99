"""The benchmark of the recipes' speed runs, and its hand-written loops do the callbacks' work."""

import copy
import time

import pytest
import torch

from benchmarks import recipe_speed
from tests.support import fitted, largest_gap, samples, small_cnn, weights

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:Predictions have collapsed")]


def batches():
    return [samples(64, seed) for seed in range(2)]


def test_it_has_a_row_for_each_step(capsys):
    recipe_speed.report(recipe_speed.measure(small_cnn(), batches(), 1, time.perf_counter))
    names = [line.split("|")[1].strip() for line in capsys.readouterr().out.splitlines()[3:]]
    assert set(names) == {*recipe_speed.CALLBACKS, *(f"{name}, by hand" for name in recipe_speed.BY_HAND)}


@pytest.mark.parametrize("name", ["AdversarialTraining", "TRADES"])
def test_a_loop_trains_like_its_callback_but_for_the_random_start(name):
    def after(run, name):
        torch.manual_seed(0)
        run(name, net := copy.deepcopy(start), batches(), recipe_speed.Laps(time.perf_counter))
        return {key: value for key, value in weights(net).items() if "weight" in key}

    start = fitted(small_cnn(), steps=5)
    loop, plain = after(recipe_speed.by_hand, name), after(recipe_speed.by_hand, "plain")
    assert largest_gap(after(recipe_speed.with_callbacks, name), loop) < 0.3 * largest_gap(plain, loop)
