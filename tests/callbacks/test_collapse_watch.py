"""What FastAdversarialTraining does about a collapse, wherever in a run it comes."""

from contextlib import closing
from datetime import timedelta
from pathlib import Path

import pytest
import pytorch_lightning
import torch
from lightning.pytorch.callbacks import EMAWeightAveraging, ModelCheckpoint, StochasticWeightAveraging
from lightning.pytorch.loggers import CSVLogger
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader, IterableDataset

from lightning_robust.callbacks import AWP, FastAdversarialTraining, SoftEquivariance, SpectralClip
from tests.callbacks import collapsing
from tests.callbacks.collapsing import COLLAPSED, DOUBTFUL, EPS, Collapses, fit, on_grid
from tests.contracts.rank_pair import RankPair
from tests.contracts.test_distributed import skip_without_fsdp2
from tests.support import assert_same, largest_gap, true_norm, weights

slow = pytest.mark.slow


def saved(path):
    return torch.load(path, weights_only=True)


class Endless(IterableDataset):
    def __iter__(self):
        while True:
            yield from on_grid()


def test_it_stops_and_leaves_the_sound_weights_everywhere():
    module, callback = Collapses({12: COLLAPSED}), FastAdversarialTraining(EPS)
    saver = ModelCheckpoint("files", monitor="score", mode="max", save_last=True)
    trainer, (message,) = fit(module, callback, EMAWeightAveraging(decay=0.5), saver, min_epochs=4, min_steps=30)
    assert callback.collapsed_at == trainer.global_step == 16
    assert "at step 16: on 128 training samples" in message
    assert "weights of step 8. Lower eps" in message
    assert (trainer.min_epochs, trainer.min_steps) == (4, 30)
    files = [saved(path)["state_dict"] for path in (saver.best_model_path, saver.last_model_path)]
    for found in (weights(module), module.validated[-1], *files):
        assert_same(found, module.history[8])


POSITIONS = {
    "in the first epoch": ({5: COLLAPSED}, {"check_every_n_steps": 3}, {}, 3, 6),
    "before any check": ({2: COLLAPSED}, {}, {}, 0, 8),
    "within an endless epoch": ({30: COLLAPSED}, {"check_every_n_steps": 20}, {"max_steps": 999}, 20, 40),
    "just before max_steps": ({12: COLLAPSED}, {}, {"max_steps": 13}, 8, 13),
    "just before max_steps, no validation": ({12: COLLAPSED}, {}, {"max_steps": 13, "limit_val_batches": 0}, 8, 13),
    "before a validation in mid-epoch": ({11: COLLAPSED}, {}, {"val_check_interval": 2}, 10, 12),
    "under accumulation": ({4: COLLAPSED}, {}, {"accumulate_grad_batches": 3, "val_check_interval": 4}, 3, 4),
    "under bf16": ({12: COLLAPSED}, {}, {"precision": "bf16-mixed"}, 8, 16),
    "slowly": ({9: DOUBTFUL, 25: COLLAPSED}, {}, {}, 8, 32),
}


@slow
@pytest.mark.parametrize("position", POSITIONS)
def test_a_collapse_is_found_in_any_position(position):
    gains, settings, of_trainer, sound, found = POSITIONS[position]
    data = DataLoader(Endless(), batch_size=None) if "endless" in position else None
    module, callback = Collapses(gains), FastAdversarialTraining(EPS, **settings)
    trainer, _ = fit(module, callback, data=data, **of_trainer)
    assert callback.collapsed_at == trainer.global_step == found
    assert module.gain == 0
    parameters = {name: module.history[sound][name] for name, _ in module.named_parameters()}
    assert_same({name: value.detach() for name, value in module.named_parameters()}, parameters)
    assert all(seen["gain"] < COLLAPSED for seen in module.validated)


@slow
def test_a_run_that_never_had_a_gap_to_widen_ends_with_a_warning():
    callback = FastAdversarialTraining(EPS)
    trainer, (message,) = fit(Collapses({0: COLLAPSED}), callback, max_epochs=2)
    assert (trainer.global_step, callback.collapsed_at) == (16, None)
    assert message.startswith("The final model withstands only a one-step attack")


@slow
def test_with_warn_it_warns_once_and_goes_on():
    module, callback = Collapses({12: COLLAPSED}), FastAdversarialTraining(EPS, on_collapse="warn")
    trainer, (message,) = fit(module, callback, max_epochs=3)
    assert (callback.collapsed_at, trainer.global_step, module.gain) == (16, 24, COLLAPSED)
    assert "Training goes on" in message


SAVERS = {
    "by default": {},
    "last alone": {"save_last": True, "save_top_k": 0},
    "every 3 steps": {"every_n_train_steps": 3, "save_last": True},
    "every 3 steps, ranked": {"every_n_train_steps": 3, "monitor": "step", "mode": "max", "save_last": True},
    "by the clock": {"train_time_interval": timedelta(microseconds=1), "monitor": "step", "mode": "max"},
    "every 2 epochs": {"every_n_epochs": 2, "save_last": True},
    "ranked, with one name": {"monitor": "score", "mode": "max", "filename": "best", "save_last": "link"},
    "the best three": {"monitor": "score", "mode": "max", "save_top_k": 3, "save_weights_only": True},
    "ranked, every 2 epochs": {"monitor": "score", "mode": "max", "every_n_epochs": 2},
}


@slow
@pytest.mark.parametrize("name", SAVERS)
def test_no_checkpoint_is_left_with_weights_from_the_decline(name):
    saver = ModelCheckpoint("files", **SAVERS[name])
    fit(Collapses({14: DOUBTFUL, 17: COLLAPSED}), saver, FastAdversarialTraining(EPS))
    files = list(Path("files").glob("*.ckpt"))
    assert files
    assert [path.name for path in files if saved(path)["state_dict"]["gain"] != 0] == []
    assert saver.save_top_k == 0 or Path(saver.best_model_path).exists()
    assert not saver.save_last or Path(saver.last_model_path).exists()


@slow
def test_a_ranked_checkpoint_from_the_decline_is_set_aside_and_not_lost():
    saver = ModelCheckpoint("files", **SAVERS["ranked, with one name"])
    fit(Collapses({14: DOUBTFUL, 17: COLLAPSED}), saver, FastAdversarialTraining(EPS))
    assert saved("files/best.ckpt.collapsed")["state_dict"]["gain"] == DOUBTFUL
    assert Path(saver.best_model_path).name == "best.ckpt"


@slow
def test_a_saver_that_keeps_all_files_loses_none_and_ranks_a_sound_one_first():
    saver = ModelCheckpoint("files", monitor="score", mode="max", save_top_k=-1)
    fit(Collapses({14: DOUBTFUL, 17: COLLAPSED}), saver, FastAdversarialTraining(EPS))
    assert len(list(Path("files").iterdir())) == 3
    assert saved(saver.best_model_path)["state_dict"]["gain"] == 0


OTHERS = {
    "EMA": lambda: EMAWeightAveraging(decay=0.9),
    "EMA that has not started": lambda: EMAWeightAveraging(update_starting_at_step=99),
    "SWA": lambda: StochasticWeightAveraging(0.001, swa_epoch_start=2),
    "AWP": AWP,
}


@slow
@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("name", OTHERS)
def test_other_callbacks_end_with_the_sound_weights_in_either_order(name, order):
    module, saver = Collapses({12: COLLAPSED}), ModelCheckpoint("files")
    fit(module, *[FastAdversarialTraining(EPS, check_every_n_steps=5), OTHERS[name]()][::order], saver, max_epochs=2)
    for found in (weights(module), module.validated[-1], saved(saver.best_model_path)["state_dict"]):
        assert_same(found, module.history[8])


@slow
@pytest.mark.parametrize("order", [1, -1])
def test_latent_weights_go_back_too(order):
    def run(gains, epochs):
        module, soft = Collapses(gains), SoftEquivariance("C4", softness=0.9)
        fit(module, *[FastAdversarialTraining(EPS), soft][::order], max_epochs=epochs)
        return dict(module.named_parameters()), soft.state_dict()["latents"]

    assert_same(run({12: COLLAPSED}, 5), run({}, 1))


@slow
@pytest.mark.parametrize("order", [1, -1])
def test_weights_from_between_two_clips_are_clipped(order):
    module, callback = Collapses({15: COLLAPSED}), FastAdversarialTraining(EPS, check_every_n_steps=6)
    module.configure_optimizers = lambda: torch.optim.SGD(module.parameters(), 0.1)
    fit(module, *[callback, SpectralClip(0.5, layers=["Linear"], every_n_steps=50)][::order])
    assert (callback.collapsed_at, module.gain) == (16, 0)
    assert true_norm(module.nets[0][-1], (64,)) < 0.501


@slow
def test_it_serves_the_other_lightning_package():
    members = {name: value for name, value in vars(Collapses).items() if callable(value) and name != "__init__"}
    module, like = type("Module", (pytorch_lightning.LightningModule,), members)(), Collapses({12: COLLAPSED})
    module.nets, module.gains, module.history, module.validated = like.nets, like.gains, {}, []
    module.register_buffer("gain", like.gain)
    others = pytorch_lightning.callbacks.EMAWeightAveraging(), pytorch_lightning.callbacks.ModelCheckpoint("files")
    fit(module, FastAdversarialTraining(EPS), *others, package=pytorch_lightning)
    assert_same(saved(others[1].best_model_path)["state_dict"], module.history[8])


@slow
@pytest.mark.parametrize(("gain", "sound", "copies"), [(0.0, 16, 0), (DOUBTFUL, 8, 1)])
def test_a_resumed_run_goes_back_to_weights_from_before_the_break(gain, sound, copies):
    first = Collapses({12: gain})
    fit(first, FastAdversarialTraining(EPS), max_epochs=2)[0].save_checkpoint("run.ckpt")
    state = saved("run.ckpt")["callbacks"]["FastAdversarialTraining"]
    shapes = [leaf.shape for leaf in tree_leaves(state) if isinstance(leaf, torch.Tensor)]
    assert sorted(shapes) == sorted(copies * [value.shape for value in weights(first).values()])  # and so no samples
    module = Collapses({17: COLLAPSED})
    trainer, _ = fit(module, FastAdversarialTraining(EPS), checkpoint="run.ckpt")
    assert trainer.global_step == 24
    assert_same(weights(module), (first.history | {16: weights(first)})[sound])


@slow
def test_a_stopped_run_can_go_on_from_its_last_file_and_the_callback_can_serve_again():
    callback, saver = FastAdversarialTraining(EPS), ModelCheckpoint("files", save_last=True)
    fit(Collapses({12: COLLAPSED}), callback, saver)
    for checkpoint in (saver.last_model_path, None):
        trainer, messages = fit(Collapses(), callback, checkpoint=checkpoint, max_epochs=3)
        assert (trainer.global_step, callback.collapsed_at, messages) == (24, None, [])


@slow
def test_every_check_reaches_the_logger():
    logger = CSVLogger("logs")
    fit(Collapses({12: COLLAPSED}), FastAdversarialTraining(EPS, check_every_n_steps=5), logger=logger)
    header, *rows = (line.split(",") for line in Path(logger.log_dir, "metrics.csv").read_text().splitlines())
    checks = [row for row in (dict(zip(header, row, strict=True)) for row in rows) if row["train/fast/gap"]]
    assert [int(row["step"]) for row in checks] == [4, 7, 12]
    one, multi, gap = (
        float(checks[-1][f"train/fast/{key}"]) for key in ("one_step_accuracy", "multi_step_accuracy", "gap")
    )
    assert gap == pytest.approx(one - multi)
    assert one > 0.9 > 0.2 > multi


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    with closing(RankPair(tmp_path_factory.mktemp("ranks"))) as pair:
        yield pair


@slow
@pytest.mark.parametrize("setting", ["ddp", "fsdp2"])
def test_two_ranks_stop_together_on_what_one_has_seen(ranks, setting, tmp_path):
    if setting == "fsdp2":
        skip_without_fsdp2()
    first, second = ranks(collapsing.on_two_ranks, setting, str(tmp_path))
    assert first["step"] == second["step"] == 24
    assert first["gap"] == second["gap"] > 0.2
    assert "on 240 training samples" in first["messages"][0]
    assert Path(first["best"]).name == Path(second["best"]).name == "epoch=2-step=24.ckpt"
    for found in (first, second):
        assert_same(found["weights"], first["sound"])
    assert largest_gap(first["weights"], weights(Collapses())) > 1e-4
