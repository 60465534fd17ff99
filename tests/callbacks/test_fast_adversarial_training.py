"""N-FGSM against its formula, and the watch on runs that really collapse and on runs that do not."""

import lightning.pytorch as pl
import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, interpolate
from torch.utils.data import DataLoader

from lightning_robust import InputSpace, RobustnessWarning
from lightning_robust.attacks import FGSM
from lightning_robust.callbacks import AWP, TRADES, AdversarialTraining, FastAdversarialTraining
from lightning_robust.core.guard import evaluation_guard
from lightning_robust.core.threat.noise import derive_seed, uniform_per_sample
from lightning_robust.modules import CanonicalizedClassifier
from tests.contracts.defaults.ordinary import OneNet, digits, strided_cnn
from tests.support import (
    Function,
    Plain,
    assert_same,
    largest_gap,
    loader,
    make_trainer,
    samples,
    small_cnn,
    trace_of,
    weights,
)

pytestmark = pytest.mark.filterwarnings("ignore:Predictions have collapsed", "ignore:You defined a `validation_step`")
slow = pytest.mark.slow


def gradient_sign(model, x, y):
    with evaluation_guard(model, x) as (x,):
        return torch.autograd.grad(cross_entropy(model(x.requires_grad_()), y), x)[0].sign()


class InPlainTorch(Plain):
    """Only the uniform numbers come from the library."""

    def on_after_batch_transfer(self, batch, dataloader_idx):
        (x, y), batch_idx = batch, self.trainer.fit_loop.epoch_loop.batch_progress.current.completed
        uniform = uniform_per_sample(x, 16, derive_seed(0, self.current_epoch, batch_idx, 0)).view_as(x)
        noisy = x + 2 * 0.1 * (2 * uniform - 1)
        return (noisy + 0.1 * gradient_sign(self, noisy.clamp(0, 1), y)).clamp(0, 1), y


class Records(Plain):
    def __init__(self):
        super().__init__()
        self.seen = []

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.seen.append(outputs["x"])

    def training_step(self, batch, batch_idx):
        return {"loss": self.loss(batch, batch_idx), "x": batch[0]}


def trained(module, *callbacks, data=None, **settings):
    make_trainer(*callbacks, limit_val_batches=0, **settings).fit(module, data or loader(24))
    return module


def batches_of(*pairs):
    return DataLoader(pairs, batch_size=None)


def test_it_ends_with_the_weights_of_the_formula():
    module = trained(Plain(), FastAdversarialTraining(0.1))
    assert_same(weights(module), weights(trained(InPlainTorch())), atol=1e-6)
    assert largest_gap(weights(module), weights(trained(Plain()))) > 1e-3


@slow
def test_without_noise_it_is_fgsm_training():
    callbacks = FastAdversarialTraining(0.1, noise=0, warmup_steps=2), AdversarialTraining(FGSM(0.1), warmup_steps=2)
    assert_same(*(weights(trained(Plain(), callback)) for callback in callbacks))


@slow
def test_it_combines_with_awp():
    expected = trained(InPlainTorch(), AWP(0.05))
    assert_same(weights(trained(Plain(), AWP(0.05), FastAdversarialTraining(0.1))), weights(expected), atol=1e-6)
    assert largest_gap(weights(expected), weights(trained(InPlainTorch()))) > 1e-4


@slow
def test_the_noise_is_uniform_new_in_each_epoch_and_in_pixel_units():
    space, (x, y) = InputSpace(bounds=(-5, 5), mean=0.4, std=0.25), samples(256)
    callback, module = FastAdversarialTraining(0.1, space=space), Records()
    trained(module, callback, data=batches_of((space.from_pixels(x), y)), max_epochs=2)
    first, second = ((space.to_pixels(seen) - x) / 0.1 for seen in module.seen)
    assert 2.95 < first.abs().max() < 3.001
    assert first.var().item() == pytest.approx(4 / 3 + 1, rel=0.1)  # of the noise and of the sign
    assert (first - second).abs().mean() > 1


@slow
def test_inputs_stay_in_their_bounds_and_ignored_samples_stay_clean():
    x, y = samples(16)
    x, y[::4] = x.round(), -100
    (seen,) = trained(Records(), FastAdversarialTraining(0.2), data=batches_of((x, y))).seen
    assert (seen.min(), seen.max()) == (0, 1)
    assert (seen != x).flatten(1).any(dim=1).tolist() == (y >= 0).tolist()


class Draws(Plain):
    def loss(self, batch, batch_idx):
        x, y = batch
        return super().loss((nn.functional.dropout(x, 0.1) + 0.01 * torch.randn_like(x), y), batch_idx)


@slow
@pytest.mark.parametrize("kind", [Plain, Draws])
def test_checks_leave_no_trace(kind):
    def trace_with(every):
        module = trained(kind(), FastAdversarialTraining(0.05, check_every_n_steps=every), accumulate_grad_batches=2)
        return trace_of(module) | {"identity": None}

    assert trace_with(1) == trace_with(100)


@slow
def test_it_logs_the_accuracies_of_the_first_samples_of_the_first_batches(torchattacks):
    x, y = digits()[0]
    module, trainer = OneNet(), make_trainer(FastAdversarialTraining(0.1), max_epochs=3)
    trainer.fit(module, batches_of(*zip(x.split(64), y.split(64), strict=True)))
    x, y = (part[:512].unflatten(0, (8, 64))[:, :32].flatten(0, 1) for part in (x, y))
    attacks = torchattacks.FGSM(module.eval(), 0.1), torchattacks.PGD(module, 0.1, 0.05, 5)
    one, multi = ((module(attack(x, y)).argmax(dim=1) == y).float().mean().item() for attack in attacks)
    assert 0.3 < one < 0.9
    assert trainer.callback_metrics["train/fast/one_step_accuracy"].item() == pytest.approx(one, abs=0.005)
    assert trainer.callback_metrics["train/fast/multi_step_accuracy"].item() == pytest.approx(multi, abs=0.02)


@slow
def test_a_reloaded_loader_gives_a_new_fixed_batch():
    class Reloads(Plain):
        def train_dataloader(self):
            x, y = samples(16)
            return batches_of((x, y) if self.current_epoch else {"image": x, "label": y})

        def training_step(self, batch, batch_idx):
            return self.loss(batch if self.current_epoch else (batch["image"], batch["label"]), batch_idx)

    settings = {"max_epochs": 2, "reload_dataloaders_every_n_epochs": 1, "limit_val_batches": 0}
    trainer = make_trainer(FastAdversarialTraining(0.05), **settings)
    trainer.fit(Reloads())
    assert trainer.callback_metrics["train/fast/one_step_accuracy"] > 0


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"eps": 8}, "Did you mean 8/255"),
        ({"eps": -0.1}, "eps must be at least 0"),
        ({"noise": float("nan")}, "noise must be"),
        ({"on_collapse": "raise"}, "on_collapse must be one of 'stop', 'warn'"),
        ({"check_every_n_steps": 0}, "check_every_n_steps must be at least 1"),
        ({"eps": FGSM(0.1)}, "eps must be a number"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises((TypeError, ValueError), match=message):
        FastAdversarialTraining(**({"eps": 0.1} | settings))


class OnLargeDigits(OneNet):
    def __init__(self, seed):
        torch.manual_seed(seed)
        super().__init__(lambda: nn.Sequential(nn.Conv2d(1, 8, 5), nn.ReLU(), nn.Flatten(), nn.Linear(8 * 144, 10)))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)


def large_digits(split):
    x, y = digits()[split]
    return interpolate(x, scale_factor=2).double(), y


def run_on_large_digits(callback, seed=0, epochs=14):
    """In float64, where another processor's rounding is too small to turn a gradient's sign."""
    data = batches_of(*zip(*(part.split(64) for part in large_digits(0)), strict=True))
    return trained(OnLargeDigits(seed), callback, data=data, max_epochs=epochs, precision="64-true").eval()


def held_out_accuracy(attack):
    x, y = large_digits(1)
    return (attack.model(attack(x, y)).argmax(dim=1) == y).float().mean().item()


@slow
def test_fgsm_training_really_collapses_and_the_watch_keeps_weights_that_have_not(torchattacks):
    callbacks = [FastAdversarialTraining(0.2, noise=0, on_collapse=choice) for choice in ("warn", "stop")]
    with pytest.warns(RobustnessWarning, match="Catastrophic overfitting"):
        unwatched, watched = map(run_on_large_digits, callbacks)
    assert callbacks[0].collapsed_at == callbacks[1].collapsed_at == watched.global_step < unwatched.global_step
    lost, kept = (held_out_accuracy(torchattacks.PGD(model, 0.2, 0.05, 30)) for model in (unwatched, watched))
    assert held_out_accuracy(torchattacks.FGSM(unwatched, 0.2)) > 0.5
    assert lost < 0.05
    assert kept > 0.2


@slow
def test_the_default_noise_prevents_that_collapse(torchattacks):
    callback = FastAdversarialTraining(0.2)
    accuracy = held_out_accuracy(torchattacks.PGD(run_on_large_digits(callback), 0.2, 0.05, 30))
    assert callback.collapsed_at is None
    assert accuracy > 0.4


def gated(dead):
    """As if all its ReLUs were off for the first `dead` samples, whatever an attack does to them."""
    x, y = samples(16)
    x[:, 0, 0, 0] = (torch.arange(16) >= dead).float()
    net = Function(small_cnn(), lambda net, x: net(x * (x[:, :, :1, :1] > 0.5)))
    return OneNet(lambda: net), batches_of((x, y))


@slow
@pytest.mark.parametrize("make", [FastAdversarialTraining, TRADES])
def test_training_and_its_checks_warn_of_dead_gradients_only_for_most_of_a_batch(make):
    module, data = gated(dead=8)
    trained(module, make(0.05), data=data)  # the suite turns our warnings into errors
    with pytest.warns(RobustnessWarning, match="all zero.*add Square"):
        FGSM(0.05).without_early_stop()(module, *data.dataset[0])
    module, data = gated(dead=9)
    with pytest.warns(RobustnessWarning, match="all zero.*most of a training batch") as caught:
        trained(module, make(0.05), data=data)
    assert not any("Square" in str(warning.message) for warning in caught)


@slow
def test_checks_on_a_canonicalised_model_give_no_advice_that_is_meant_for_evaluation():
    module = trained(CanonicalizedClassifier(small_cnn(), "C4"), FastAdversarialTraining(0.05))
    assert module.trainer.callback_metrics["train/fast/gap"] >= 0


def with_batch_norm():
    return nn.Sequential(nn.Conv2d(1, 8, 3, 1, 1), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(8 * 64, 10))


class OneBadEpoch(pl.Callback):
    def on_train_epoch_start(self, trainer, pl_module):
        trainer.optimizers[0].param_groups[0]["lr"] = -0.02 if trainer.current_epoch == 3 else 0.02


SOUND_RUNS = {
    "plain": {},
    "batch norm, a large eps": {"build": with_batch_norm, "eps": 0.2},
    "tiny batches, many checks": {"size": 2, "count": 24, "check_every_n_steps": 4},
    "sorted by class": {"is_sorted": True},
    "a bad epoch": {"others": [OneBadEpoch()]},
    "a warm-up": {"eps": 0.25, "warmup_epochs": 5},
    "after plain training": {"build": with_batch_norm, "eps": 0.2, "plain_epochs": 4},
}


@slow
@pytest.mark.filterwarnings("ignore:.*most of a training batch")  # batches of one class kill ReLUs
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", SOUND_RUNS)
def test_a_sound_run_is_not_stopped(name, seed):
    def run(build=strided_cnn, eps=0.1, size=128, count=1280, is_sorted=False, others=(), plain_epochs=0, **settings):
        torch.manual_seed(seed)
        module, (x, y), callback = OneNet(build), digits()[0], FastAdversarialTraining(eps, seed=seed, **settings)
        order = y.argsort(stable=True) if is_sorted else torch.randperm(len(y))[:count]
        data = batches_of(*((x[rows], y[rows]) for rows in order.split(size)))
        trained(module, data=data, max_epochs=plain_epochs)
        assert trained(module, callback, *others, data=data, max_epochs=6).global_step == 6 * len(data)
        assert callback.collapsed_at is None

    run(**SOUND_RUNS[name])
