"""Whatever changes weights outside the optimiser leaves two ranks with the same bits, though they round differently."""

from contextlib import closing

import pytest
import torch
from torch import nn

from tests.callbacks import noisy_ranks
from tests.callbacks.noisy_ranks import BATCHES, EPOCHS, FULL_CLIPS, METHODS
from tests.contracts.rank_pair import RankPair
from tests.contracts.test_distributed import skip_without_fsdp2
from tests.support import Plain, assert_same, largest_gap, true_norm

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    with closing(RankPair(tmp_path_factory.mktemp("ranks"))) as pair:
        yield pair


def assert_equal_after_each_step(first, second):
    assert len(first["states"]) == BATCHES * EPOCHS
    assert_same(first["states"], second["states"])
    assert largest_gap(first["states"][0][0], first["states"][-1][0]) > 1e-3


@pytest.mark.parametrize("method", METHODS)
def test_under_ddp_also_the_average_and_its_statistics_are_equal(ranks, method):
    first, second = ranks(noisy_ranks.trained, method, "ddp")
    assert_equal_after_each_step(first, second)
    is_renewed = method != "a user's"
    assert_same(
        *({k: v for k, v in run["final"].items() if is_renewed or "running" not in k} for run in (first, second))
    )


@pytest.mark.parametrize("method", METHODS)
def test_a_step_takes_one_broadcast(ranks, method):
    """The sums before and after a full clip are for the largest input's size, and for batch norm's statistics."""
    first, second = ranks(noisy_ranks.trained, method, "ddp")
    assert first["collectives"] == second["collectives"]
    for step, collectives in enumerate(first["collectives"], 1):
        collectives = {kind: count for kind, count in collectives.items() if step > 1 or kind != "allgather"}  # shapes
        if step not in FULL_CLIPS:
            assert collectives == {"broadcast": 1}
        elif "paired" in method:  # clips and new statistics alternate, and each round has one of either
            assert collectives["broadcast"] == collectives["allreduce"] - 1
        else:
            assert collectives in [{"broadcast": 1}, *({"broadcast": 1, "allreduce": sums} for sums in (1, 2, 3))]


@pytest.mark.parametrize("setting", ["mixed dtypes", "accumulation", "manual optimisation"])
def test_stacked_callbacks_in_other_settings(ranks, setting):
    first, second = ranks(noisy_ranks.trained, "stacked", setting)
    assert_equal_after_each_step(first, second)
    assert_same(first["final"], second["final"])
    assert max(collectives.get("broadcast", 0) for collectives in first["collectives"]) == 1
    if setting == "manual optimisation":  # the sum is DDP's own, from a backward pass inside our wrapper
        assert all(first["collectives"][step - 1] == {"broadcast": 1, "allreduce": 1} for step in (2, 4, 7, 8))


@pytest.mark.parametrize("setting", ["fsdp2", "fsdp2, replicated"])
@pytest.mark.parametrize("method", ["stacked", "max_error"])
def test_under_fsdp2(ranks, method, setting):
    skip_without_fsdp2()
    first, second = ranks(noisy_ranks.trained, method, setting)
    assert_equal_after_each_step(first, second)
    assert_same(first["final"], second["final"])


@pytest.mark.parametrize("setting", ["ddp", "fsdp2"])
def test_ranks_that_would_decide_differently_do_not_hang(ranks, setting):
    """With this much noise, the second rank alone finds the norms off their limit."""
    if setting == "fsdp2":
        skip_without_fsdp2()
    first, second = ranks(noisy_ranks.trained, "SpectralClip, paired", setting, 0.1)
    assert_equal_after_each_step(first, second)
    saved = Plain()
    saved.load_state_dict(first["final"])
    assert all(0.45 < true_norm(net[:2], (1, 4, 4)) < 0.505 for net in saved.nets)


@pytest.mark.parametrize("settings", [{"val_check_interval": 3}, {"max_steps": 3}], ids=["validation", "stop"])
def test_the_next_full_clip_is_at_the_largest_input_of_any_rank(ranks, settings):
    first, second = ranks(noisy_ranks.with_one_larger_image, settings)
    assert_same(first, second)
    for state in first:
        (convolution := nn.Conv2d(1, 4, 3)).load_state_dict(state)
        assert true_norm(convolution, (1, 8, 8)) == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize("larger_rank", [0, 1])
def test_a_step_that_resizes_on_one_rank_gets_the_limit_at_the_larger_size(ranks, larger_rank):
    first, second = ranks(noisy_ranks.resized_in_the_step, larger_rank)
    assert_same(first, second)
    (convolution := nn.Conv2d(1, 4, 3)).load_state_dict(first)
    assert true_norm(convolution, (1, 8, 8)) == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize("case", ["ignored", "post-local SGD"])
def test_weights_that_are_meant_to_differ_are_left_alone(ranks, case):
    first, second = ranks(noisy_ranks.meant_to_differ, case, True)
    assert not torch.equal(first["nets.0.4.weight"], second["nets.0.4.weight"])
    assert_same([first, second], ranks(noisy_ranks.meant_to_differ, case, False))
