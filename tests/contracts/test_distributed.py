"""Drop-in, the same function, resume and one answer on two gloo ranks: DDP, ddp_spawn and FSDP2."""

import re

import pytest
import torch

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
    run_on_two_ranks,
    samples,
    true_norm,
    weights,
)


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return run_on_two_ranks("tests.contracts.two_ranks", tmp_path_factory.mktemp("ranks"))


def parameters_of(state):
    return {name: value for name, value in state.items() if name.endswith(("weight", "bias"))}


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("name", CALLBACKS)
def test_same_weights_as_by_hand_and_on_both_ranks(ranks, name, setting):
    if not is_supported(name, setting):
        assert all(re.match(f'{name} cannot run under FSDP2.*"ddp"', results[setting, name]) for results in ranks)
        return
    for results in ranks:
        assert_same(*results[setting, name])
    first, second = (parameters_of(results[setting, name][0]) for results in ranks)
    assert_same(first, second)
    assert largest_gap(first, weights(Plain())) > 1e-3


@pytest.mark.parametrize(
    ("name", "setting"),
    [(name, setting) for name in CALLBACKS for setting in ("ddp", "fsdp2") if is_supported(name, setting)],
)
def test_a_module_that_works_in_its_step_ends_like_its_twin(ranks, name, setting):
    for results in ranks:
        (logged, logged_by_twin), (state, state_of_twin) = results["twins", setting, name]
        assert logged == pytest.approx(logged_by_twin, rel=1e-4, abs=1e-6, nan_ok=True)
        assert_same(state, state_of_twin, atol=1e-5)
        assert largest_gap(state, weights(WorksInForward())) > 1e-3


@pytest.mark.filterwarnings("ignore:Masking check", "ignore:Some pairs have no transfer rate")
def test_on_two_ranks_it_gets_the_figures_of_its_twin_on_one(ranks):
    expected = pytest.approx(measured(WorksInForward()), rel=1e-4, abs=1e-6, nan_ok=True)
    assert [results["twins", setting] for results in ranks for setting in ("ddp", "fsdp2")] == [expected] * 4


def test_only_second_derivatives_are_refused(ranks):
    assert_same(*ranks[0]["dropout only"], atol=1e-5)
    assert "cannot run under FSDP2" in ranks[0]["own second derivative"]
    assert "sync_batchnorm=False" in ranks[0]["synced"]


@pytest.mark.parametrize("name", [name for name, row in CALLBACKS.items() if row.runs_sharded])
def test_fsdp2_gives_the_weights_of_ddp(ranks, name):
    assert_same(ranks[0]["fsdp2", name][0], ranks[0]["ddp, own buffers", name][1], atol=1e-5)


@pytest.mark.parametrize("group", SPAWNED)
def test_every_callback_gives_the_weights_of_ddp_under_ddp_spawn(ranks, group):
    module = Plain()
    trainer = make_trainer(*spawned_callbacks(group), devices=2, strategy="ddp_spawn", max_epochs=2)
    trainer.fit(module, loader(64), loader(11, seed=1))
    assert_same(weights(module), ranks[0]["together", group], atol=1e-5)
    assert largest_gap(weights(module), ranks[0]["ddp", "RobustnessMonitor"][1]) > 1e-3


@pytest.mark.filterwarnings("ignore:Masking check")
@pytest.mark.parametrize("setting", ["ddp", "fsdp2"])
@pytest.mark.parametrize(("case", "total"), list(zip(EVALUATIONS, [101, 101, 1, 21], strict=True)))
def test_two_ranks_count_each_sample_once_and_give_the_figure_of_one(ranks, setting, case, total):
    expected = evaluate(case, Plain())
    assert expected["test/counted/total"] == total
    assert total == 1 or 0 < expected["test/pgd"] < expected["test/clean"]
    for results in ranks:
        assert results[setting, case] == pytest.approx(expected, rel=1e-5, abs=1e-6, nan_ok=True)


@pytest.mark.parametrize("setting", ["ddp, own buffers", "fsdp2"])
def test_ranks_that_keep_their_own_batch_norm_statistics_agree_after_clipping(ranks, setting):
    first, second = (results[setting, "paired clip"] for results in ranks)
    assert torch.equal(first["nets.0.1.running_var"], second["nets.0.1.running_var"])
    assert_same(parameters_of(first), parameters_of(second))
    saved = Plain()
    saved.load_state_dict(first)
    assert all(0.45 < true_norm(net[:2], (1, 4, 4)) < 0.505 for net in saved.nets)


@pytest.mark.parametrize("setting", ["ddp, own buffers", "fsdp2"])
def test_clipping_and_equivariance_both_hold_on_two_ranks(ranks, setting):
    assert_same(*(parameters_of(results[setting, "clipped and strict"]) for results in ranks))
    saved = Plain()
    saved.load_state_dict(ranks[0][setting, "clipped and strict"])
    for net in saved.nets:
        assert 0.4 < true_norm(net[0], (1, 4, 4)) < 0.505
        assert_same(net[0].weight.rot90(1, (2, 3)), net[0].weight, atol=1e-7)


def test_the_transfer_matrix_adds_up_the_ranks(ranks):
    metric = METRICS["transfer"]()
    metric.update(fitted(Plain()), *samples(101, seed=2))
    for results in ranks:
        torch.testing.assert_close(results["matrix"], metric.matrix(), rtol=0, atol=0, equal_nan=True)


def test_padding_is_left_out_of_other_loaders_or_they_are_refused(ranks):
    assert [ranks[0][name] for name in ("a stream", "3 ready batches", "own batches of 12 samples")] == [16, 11, 12]
    assert all("cannot tell where Backwards puts those" in rank["own batches of 11 samples"] for rank in ranks)


def test_members_inside_one_shard_unit_are_refused(ranks):
    assert "Apply fully_shard to each" in ranks[0]["sharded as one"]


def test_data_modules_share_the_training_set_between_ranks(ranks):
    first, second = (set(results["digits"]) for results in ranks)
    assert len(first | second) == 1293
    assert len(first & second) == 1  # the padding


@pytest.mark.parametrize("name", CALLBACKS)
def test_a_resumed_ddp_run_ends_like_an_unbroken_one(ranks, name):
    assert_same(ranks[0]["resumed", name], ranks[0]["ddp", name][0])


def test_a_model_wrapped_in_ddp_is_measured_without_a_hang(ranks):
    (first, first_alone), (second, second_alone) = (results["wrapped in ddp"] for results in ranks)
    assert first == first_alone > second == second_alone


class SavesFigures(Plain):
    def on_test_end(self):
        torch.save(
            {key: value.item() for key, value in self.trainer.callback_metrics.items()}, f"{self.global_rank}.pt"
        )


@pytest.mark.filterwarnings("ignore:Masking check")
def test_every_metric_gives_the_figure_of_one_device_under_ddp_spawn():
    expected = evaluate("101 samples", Plain())
    evaluate("101 samples", SavesFigures(), devices=2, strategy="ddp_spawn")
    for rank in (0, 1):
        assert torch.load(f"{rank}.pt") == pytest.approx(expected, rel=1e-5, abs=1e-6, nan_ok=True)
