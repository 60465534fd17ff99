"""A wrong guess leaves nothing behind: not in the random numbers, a cache, a tally or a warning."""

import copy

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule

from lightning_robust.attacks import PGD, Square
from lightning_robust.core.probe.cache import ProbeCache, traits_of
from lightning_robust.core.probe.output_items import _tallies
from lightning_robust.core.repeated_passes import speculate
from lightning_robust.core.speculation import Speculation, rarely
from tests.devices.simulator import counting_waits
from tests.support import Function, assert_same, counting, samples

pytestmark = pytest.mark.filterwarnings("ignore:For some samples the input gradients")


def with_black_pixels(device):
    """At which a root has no finite gradient, so that a guess is wrong."""
    x, y = samples(8)
    return (x * (x > 0.3)).to(device), y.to(device)


def draws_of(model, device):
    x, draws = torch.ones(1, device=device), []
    speculate(lambda: draws.append(torch.rand(2, device=device).tolist()) or rarely(x > 0), model, x, Speculation())
    return draws


def test_both_attempts_get_the_same_random_numbers(gpu):
    first, second = draws_of(nn.Linear(1, 1), gpu)
    assert first == second


def test_a_sharded_model_is_not_run_twice(gpu):
    sharded = nn.Linear(1, 1)
    sharded.__class__ = type("Sharded", (FSDPModule, nn.Linear), {})
    assert len(draws_of(sharded, gpu)) == 1


@pytest.mark.filterwarnings("ignore:A sample's output depends")
def test_traits_that_are_kept_rest_on_no_guess(gpu, model):
    mixes = Function(copy.deepcopy(model), lambda net, x: net(x - x.mean(dim=0))).to(gpu)
    with ProbeCache().in_use():
        assert Speculation().run(lambda: traits_of(mixes, samples(4)[0].to(gpu), True, False)).depends_on_batch


def test_samples_count_once_in_the_choice_among_several_outputs(gpu, model):
    pair = Function(copy.deepcopy(model), lambda net, x: (net(x.sqrt()), x.flatten(1))).to(gpu)
    PGD(0.05, 2, random_start=False).for_training(0, 0)(pair, *with_black_pixels(gpu))
    assert sum(tally["samples"] for owner, tally in _tallies.items() if owner is pair) == 8


def test_one_attacks_rare_case_does_not_touch_another(gpu, model):
    (rooted, passes), (x, y) = counting(Function(copy.deepcopy(model), lambda net, x: net(x.sqrt()))), samples(8)
    rooted, black, rounds = rooted.to(gpu), with_black_pixels(gpu), []
    for _ in range(2):
        passes.clear()
        PGD(0.01, 2, random_start=False, early_stop=False)(rooted, *black)
        rounds.append(len(passes))
        with counting_waits() as waits:
            Square(0.01, 20)(rooted, x.to(gpu), y.to(gpu))
        assert waits.total() < 20
    assert rounds[1] < rounds[0]


def test_a_sample_that_is_done_cannot_cause_a_warning(device):
    """It is wrong after one step, and would reach NaN at the third."""

    def model(x):
        return torch.cat([0 * x + 0.55, x + 0 * (0.75 - x).sqrt()], dim=1)

    x, y = torch.tensor([[0.5], [0.0]], device=device), torch.zeros(2, dtype=torch.long, device=device)
    assert_same(PGD(0.4, 4, 0.1, random_start=False)(model, x, y).cpu(), torch.tensor([[0.6], [0.4]]), atol=1e-6)


@pytest.mark.slow
def test_an_exported_model_of_a_fixed_batch_size(gpu):
    x, y = (tensor.to(gpu) for tensor in samples(8))
    net = nn.Sequential(nn.Flatten(), nn.Linear(16, 4)).eval()
    exported = torch.export.export(net, (samples(3)[0],)).module()
    with gpu:
        expected = PGD(0.05, 2).for_training(0, 0)(exported, x.cpu(), y.cpu())
    exported.to(gpu)
    with counting_waits() as waits:
        assert_same(PGD(0.05, 2).for_training(0, 0)(exported, x, y).cpu(), expected, atol=1e-6)
    assert waits.total() <= 3
