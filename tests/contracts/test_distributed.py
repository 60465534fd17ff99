"""Drop-in, the same function, resume and one answer on two gloo ranks: DDP, ddp_spawn and FSDP2."""

import functools
import re
from contextlib import closing

import pytest
import torch

from tests.callbacks import noisy_ranks
from tests.contracts import two_ranks
from tests.contracts.matrix import matrix
from tests.contracts.rank_pair import RankPair
from tests.contracts.rows import CALLBACKS, METRICS
from tests.contracts.twins import WorksInForward, measured
from tests.contracts.two_ranks import EVALUATIONS, SETTINGS, SPAWNED, evaluate, is_supported, spawned_callbacks
from tests.support import (
    Plain,
    assert_same,
    fitted,
    largest_gap,
    loader,
    make_trainer,
    samples,
    true_norm,
    weights,
)


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    with closing(RankPair(tmp_path_factory.mktemp("ranks"))) as pair:
        yield pair


def skip_without_fsdp2():
    if not hasattr(torch.cpu.Stream, "record_event"):
        pytest.skip("this torch cannot run FSDP2 on a CPU")


@pytest.fixture(autouse=True)
def _setting_can_run(request):
    if "setting" in request.fixturenames and request.getfixturevalue("setting").startswith("fsdp2"):
        skip_without_fsdp2()


@functools.cache
def on_one_device(case):
    return evaluate(case, Plain())


def parameters_of(state):
    return {name: value for name, value in state.items() if name.endswith(("weight", "bias"))}


@matrix(
    name=(CALLBACKS, []),
    setting=(SETTINGS, []),
    also=[
        *(("AdversarialTraining", setting) for setting in SETTINGS if setting != "fsdp2, accumulation"),
        ("AdvEOAP", "ddp"),
        *((name, "fsdp2") for name in ("LOTOS", "GAL")),
    ],
    without=[(name, "ddp, accumulation, bf16") for name, row in CALLBACKS.items() if row.atol],
)
def test_same_weights_as_by_hand_and_on_both_ranks(ranks, name, setting):
    if not is_supported(name, setting):
        for message in ranks(two_ranks.refusal_of, name, setting):
            assert re.match(f'{name.partition(",")[0]} cannot run under FSDP2.*"ddp"', message)
        return
    states = ranks(two_ranks.with_callbacks, name, setting)
    assert_same(states, ranks(two_ranks.by_hand, name, setting), CALLBACKS[name].atol)
    first, second = map(parameters_of, states)
    assert_same(first, second)
    assert largest_gap(first, weights(Plain())) > 1e-3


@matrix(
    name=(CALLBACKS, []),
    setting=(["ddp", "fsdp2"], []),
    also=[("AdversarialTraining", "ddp")],
    without=[(name, "fsdp2") for name in CALLBACKS if not is_supported(name, "fsdp2")],
)
def test_a_module_that_works_in_its_step_ends_like_its_twin(ranks, name, setting):
    for (logged, logged_by_twin), (state, state_of_twin) in ranks(two_ranks.trained_twins, name, setting):
        assert logged == pytest.approx(logged_by_twin, rel=1e-4, abs=1e-6, nan_ok=True)
        assert_same(state, state_of_twin, atol=1e-5)
        assert largest_gap(state, weights(WorksInForward())) > 1e-3


@pytest.mark.filterwarnings("ignore:Masking check", "ignore:Some pairs have no transfer rate")
@pytest.mark.slow
def test_on_two_ranks_it_gets_the_metrics_of_its_twin_on_one(ranks):
    skip_without_fsdp2()
    expected = pytest.approx(measured(WorksInForward()), rel=1e-4, abs=1e-6, nan_ok=True)
    for setting in ("ddp", "fsdp2"):
        assert ranks(two_ranks.measured_in_step, setting) == [expected] * 2


@pytest.mark.slow
def test_only_second_derivatives_are_refused(ranks):
    skip_without_fsdp2()
    assert_same(*ranks(two_ranks.dropout_only)[0], atol=1e-5)
    messages = ranks(two_ranks.refusals_of_second_derivatives)[0]
    assert "cannot run under FSDP2" in messages["sharded"]
    assert "sync_batchnorm=False" in messages["synced"]


@matrix(name=([name for name, row in CALLBACKS.items() if row.runs_sharded], ["AdversarialTraining"]))
def test_fsdp2_gives_the_weights_of_ddp(ranks, name):
    skip_without_fsdp2()
    sharded = ranks(two_ranks.with_callbacks, name, "fsdp2")[0]
    assert_same(sharded, ranks(two_ranks.by_hand, name, "ddp, own buffers")[0], atol=1e-5)


# A fork skips the imports, which take most of a spawn's time, and the pickling, which test_resume.py has.
@matrix(group=(SPAWNED, []), strategy=(["ddp_spawn", "ddp_fork"], []), also=[("the rest", "ddp_fork")])
def test_every_callback_gives_the_weights_of_ddp_in_child_processes(ranks, group, strategy):
    module = Plain()
    trainer = make_trainer(*spawned_callbacks(group), devices=2, strategy=strategy, max_epochs=2)
    trainer.fit(module, loader(64), loader(11, seed=1))
    assert_same(weights(module), ranks(two_ranks.together, group)[0], atol=1e-5)
    assert largest_gap(weights(module), ranks(two_ranks.by_hand, "RobustnessMonitor", "ddp")[0]) > 1e-3


@pytest.mark.filterwarnings("ignore:Masking check")
@matrix(case=(EVALUATIONS, []), setting=(["ddp", "fsdp2"], []), also=[("3 batches", "ddp")])
def test_two_ranks_count_each_sample_once_and_give_the_result_of_one(ranks, case, setting):
    expected, total = on_one_device(case), {"1 sample": 1, "3 batches": 21}.get(case, 101)
    assert expected["test/counted/total"] == total
    assert total == 1 or 0 < expected["test/pgd"] < expected["test/clean"]
    for results in ranks(two_ranks.evaluated, case, setting):
        assert results == pytest.approx(expected, rel=1e-5, abs=1e-6, nan_ok=True)


@matrix(setting=(["ddp, own buffers", "fsdp2"], ["ddp, own buffers"]))
def test_ranks_that_keep_their_own_batch_norm_statistics_agree_after_clipping(ranks, setting):
    first, second = ranks(two_ranks.paired_clip, setting)
    assert torch.equal(first["nets.0.1.running_var"], second["nets.0.1.running_var"])
    assert_same(parameters_of(first), parameters_of(second))
    saved = Plain()
    saved.load_state_dict(first)
    assert all(0.45 < true_norm(net[:2], (1, 4, 4)) < 0.505 for net in saved.nets)


@pytest.mark.slow
@pytest.mark.parametrize("setting", ["ddp, own buffers", "fsdp2"])
def test_clipping_and_equivariance_both_hold_on_two_ranks(ranks, setting):
    first, second = ranks(two_ranks.clipped_and_strict, setting)
    assert_same(parameters_of(first), parameters_of(second))
    saved = Plain()
    saved.load_state_dict(first)
    for net in saved.nets:
        assert 0.4 < true_norm(net[0], (1, 4, 4)) < 0.505
        assert_same(net[0].weight.rot90(1, (2, 3)), net[0].weight, atol=1e-7)


def test_the_transfer_matrix_adds_up_the_ranks(ranks):
    metric = METRICS["transfer"]()
    metric.update(fitted(Plain()), *samples(101, seed=2))
    for rates in ranks(two_ranks.transfer_matrix):
        torch.testing.assert_close(rates, metric.matrix(), rtol=0, atol=0, equal_nan=True)


def test_padding_is_left_out_of_other_loaders_or_they_are_refused(ranks):
    for name, total in {"a stream": 16, "3 ready batches": 11, "own batches of 12 samples": 12}.items():
        assert ranks(two_ranks.counted, name)[0] == total
    for message in ranks(two_ranks.counted, "own batches of 11 samples"):
        assert "cannot tell where Backwards puts those" in message


def test_members_inside_one_shard_unit_are_refused(ranks):
    skip_without_fsdp2()
    assert "Apply fully_shard to each" in ranks(two_ranks.refusal_of_one_shard_unit)[0]


def test_data_modules_share_the_training_set_between_ranks(ranks):
    first, second = map(set, ranks(two_ranks.digits_of_this_rank))
    assert len(first | second) == 1293
    assert len(first & second) == 1  # the padding


@matrix(name=(CALLBACKS, ["AdversarialTraining"]))
def test_a_resumed_ddp_run_ends_like_an_unbroken_one(ranks, name, tmp_path):
    resumed = ranks(two_ranks.resumed, name, "ddp", str(tmp_path / "stopped.ckpt"))[0]
    assert_same(resumed, ranks(two_ranks.with_callbacks, name, "ddp")[0])


def test_a_model_wrapped_in_ddp_is_measured_without_a_hang(ranks):
    (first, first_alone), (second, second_alone) = ranks(two_ranks.measure_wrapped_in_ddp)
    assert first == first_alone > second == second_alone


class SavesMetrics(Plain):
    def on_test_end(self):
        torch.save(
            {key: value.item() for key, value in self.trainer.callback_metrics.items()}, f"{self.global_rank}.pt"
        )


@pytest.mark.filterwarnings("ignore:Masking check")
@pytest.mark.slow
def test_every_metric_gives_the_result_of_one_device_under_ddp_spawn():
    expected = on_one_device("101 samples")
    evaluate("101 samples", SavesMetrics(), devices=2, strategy="ddp_spawn")
    for rank in (0, 1):
        assert torch.load(f"{rank}.pt") == pytest.approx(expected, rel=1e-5, abs=1e-6, nan_ok=True)


def test_ranks_that_round_differently_stay_equal_with_one_broadcast(ranks):
    """tests/callbacks/test_replicas.py has the other methods and setups."""
    first, second = ranks(noisy_ranks.trained, "stacked", "ddp")
    assert_same(first, second)
    assert {step["broadcast"] for step in first["collectives"]} == {1}
