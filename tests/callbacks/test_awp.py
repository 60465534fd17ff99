"""AWP against known answers, on awkward weights and gradients. The contract matrix has the Trainer's setups."""

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.callbacks import OnExceptionCheckpoint
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.utils.checkpoint import checkpoint

from lightning_robust import RobustnessWarning
from lightning_robust.attacks.internal import weight_perturbation
from lightning_robust.callbacks import AWP
from tests.contracts.rows import module_class
from tests.contracts.test_drop_in import Manual
from tests.support import Plain, assert_same, loader, make_trainer, weights

GAMMA = 0.1


class Offsets(pl.Callback):
    """How far each parameter is from its true value in each backward pass."""

    def __init__(self):
        self.steps = []

    def on_train_batch_start(self, trainer, pl_module, *_):
        self.true = {name: p.detach().clone() for name, p in pl_module.named_parameters()}

    def on_before_backward(self, trainer, pl_module, loss):
        self.steps.append({name: p.detach() - self.true[name] for name, p in pl_module.named_parameters()})

    def shares(self):
        return {name: (offset.norm() / self.true[name].norm()).item() for name, offset in self.steps[-1].items()}


def offsets_in(module, data, **settings):
    make_trainer(AWP(GAMMA), offsets := Offsets(), **settings).fit(module, iter(data))
    return offsets


class Bowl(pl.LightningModule):
    """Its batch is the point to which the loss pulls the weight. It has no inputs, labels or network."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.tensor([[3.0, 4.0]]))

    def training_step(self, target):
        return (self.weight - target).square().sum() / 2

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.5)


def test_the_gradient_is_taken_uphill_and_applied_to_the_true_weights():
    offsets = offsets_in(module := Bowl(), [torch.tensor([1.0, 4.0])])
    assert_same(offsets.steps[0]["weight"], torch.tensor([[0.5, 0.0]]))  # 0.1 times the norm of 5
    assert_same(module.weight.data, torch.tensor([[3 - 0.5 * 2.5, 4.0]]))


def test_each_micro_batch_has_its_own_perturbation():
    offsets = offsets_in(module := Bowl(), torch.tensor([[1.0, 4.0], [3.0, 5.0]]), accumulate_grad_batches=2)
    assert_same([step["weight"] for step in offsets.steps], [torch.tensor([[0.5, 0.0]]), torch.tensor([[0.0, -0.5]])])
    assert_same(module.weight.data, torch.tensor([[3 - 0.25 * 2.5, 4 + 0.25 * 1.5]]))


@pytest.mark.parametrize("entry", [0.0, torch.nan, torch.inf, -torch.inf])
def test_a_gradient_without_a_direction_moves_nothing(entry):
    gradient = torch.tensor([[entry, 0.0 if entry == 0 else 1.0]])
    assert_same(weight_perturbation(torch.ones(1, 2), gradient, GAMMA), torch.zeros(1, 2))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_the_offset_has_the_length_and_direction_of_the_formula_at_any_scale(dtype):
    generator = torch.Generator().manual_seed(0)
    for scale in (1e-6, 1e-2, 1, 1e4):
        weight, gradient = (s * torch.randn(6, 5, 4, generator=generator) for s in (3, scale))
        weight, gradient = weight.to(dtype), gradient.to(dtype)
        offset = weight_perturbation(weight, gradient, GAMMA).double()
        expected = gradient.double() * (GAMMA * weight.double().norm() / gradient.double().norm())
        torch.testing.assert_close(offset, expected, rtol=1e-5, atol=0)


class Awkward(pl.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.words, self.unused = nn.Embedding(6, 4, sparse=True), nn.Linear(4, 4, bias=False)
        self.first, self.tied, self.frozen, self.teacher = (nn.Linear(4, 4, bias=name == 0) for name in range(4))
        self.tied.weight = self.first.weight
        self.frozen.requires_grad_(False)

    def training_step(self, tokens):
        features = self.words(tokens)
        return (self.frozen(self.tied(self.first(features).tanh())) - self.teacher(features)).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD([p for name, p in self.named_parameters() if "teacher" not in name], lr=0.1)


def test_only_trained_matrices_move_and_each_of_them_once():
    offsets = offsets_in(Awkward(), [torch.tensor([1, 2, 2, 2])])
    moved = {name: share for name, share in offsets.shares().items() if share}
    assert moved == pytest.approx({"words.weight": GAMMA, "first.weight": GAMMA}, rel=1e-5)
    assert offsets.steps[0]["words.weight"].any(dim=1).tolist() == [False, True, True, False, False, False]


def under_a_scaler(scale, loss_factor):
    class Faint(Plain):
        def loss(self, batch, batch_idx):
            return loss_factor * super().loss(batch, batch_idx)

    precision = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", scale))
    return offsets_in(module := Faint(), loader(8), plugins=precision), module


@pytest.mark.slow
def test_gradients_that_float16_would_lose_are_scaled_like_the_real_ones():
    offsets, _ = under_a_scaler(2.0**30, loss_factor=1e-8)
    assert offsets.shares()["nets.0.0.weight"] == pytest.approx(GAMMA, rel=1e-4)


@pytest.mark.slow
def test_a_step_that_overflows_is_skipped_and_spoils_nothing():
    offsets, module = under_a_scaler(2.0**40, loss_factor=1)
    assert not any(offsets.shares()[name] for name in ("nets.0.0.weight", "nets.0.4.weight"))
    assert_same(list(module.parameters()), list(Plain().parameters()))
    assert all(buffer.isfinite().all() for buffer in module.buffers())


@pytest.mark.slow
@pytest.mark.parametrize("mixins", [(), (Manual,)])
def test_before_its_start_the_module_trains_as_it_would_alone(mixins):
    module, offsets = module_class(*mixins, Plain)(), Offsets()
    make_trainer(AWP(GAMMA, start_epoch=1), offsets, max_epochs=2).fit(module, loader(16))
    assert [bool(step["nets.0.0.weight"].any()) for step in offsets.steps] == [False, False, True, True]


@pytest.mark.slow
def test_activation_checkpointing_has_to_be_of_the_kind_that_is_not_reentrant():
    class Recomputes(Bowl):
        def training_step(self, target):
            return checkpoint(torch.square, self.weight - target, use_reentrant=is_reentrant).sum() / 2

    data, is_reentrant = [torch.tensor([1.0, 4.0])], False
    assert_same(offsets_in(Recomputes(), data).steps, offsets_in(Bowl(), data).steps)
    is_reentrant = True
    with pytest.raises(RuntimeError, match="use_reentrant=False"):
        offsets_in(Recomputes(), data)


def test_a_start_after_the_end_gets_a_warning():
    with pytest.warns(RobustnessWarning, match="AWP starts at epoch 1"):
        make_trainer(AWP(start_epoch=1)).fit(Bowl(), iter([torch.ones(2)]))


@pytest.mark.slow
def test_clipping_and_a_checkpoint_after_a_crash_get_the_true_weights():
    class Crashes(Plain):
        def configure_gradient_clipping(self, *args, **kwargs):
            assert_same(dict(self.named_parameters()), offsets.true)
            super().configure_gradient_clipping(*args, **kwargs)

        def on_before_backward(self, loss):
            if self.global_step == 1:
                raise ArithmeticError

    trainer = make_trainer(OnExceptionCheckpoint("."), AWP(GAMMA), offsets := Offsets(), gradient_clip_val=1)
    with pytest.raises(ArithmeticError):
        trainer.fit(module := Crashes(), loader(16))
    saved = torch.load("on_exception.ckpt", weights_only=True)["state_dict"]
    assert offsets.shares()["nets.0.0.weight"] == pytest.approx(GAMMA, rel=1e-4)
    assert_same({name: saved[name] for name in offsets.true}, offsets.true)
    assert_same(weights(module), saved)


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"gamma": -0.1}, "at least 0"), ({"gamma": 5}, "at most 1"), ({"start_epoch": 0.5}, "whole number")],
)
def test_bad_settings_fail_at_once(settings, message):
    with pytest.raises((TypeError, ValueError), match=message):
        AWP(**settings)
