"""Drop-in, on one device: a callback gives the weights of a module with the method written by hand."""

import functools
import itertools
import shutil
from collections.abc import Callable
from typing import NamedTuple

import lightning.pytorch as pl
import pytest
import pytorch_lightning
import torch
from lightning.pytorch.callbacks import WeightAveraging
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch.optim.swa_utils import get_ema_avg_fn

from lightning_robust import RobustnessWarning
from tests.contracts.matrix import matrix
from tests.contracts.rows import CALLBACKS, module_class
from tests.support import EvaluationSteps, Plain, Steps, assert_same, largest_gap, loader, make_trainer, weights

pytestmark = pytest.mark.filterwarnings("ignore:Predictions have collapsed", "ignore:eps is close to the rounding step")


class ReturnsDict:
    def training_step(self, batch, batch_idx):
        return {"loss": self.loss(batch, batch_idx), "extra": batch_idx}


class SkipsSomeBatches:
    def training_step(self, batch, batch_idx):
        return None if batch_idx % 3 == 1 else self.loss(batch, batch_idx)


class NoBatchIndex:
    def training_step(self, batch):
        return self.loss(batch, self.trainer.fit_loop.epoch_loop.batch_idx)


class Manual:
    automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(self.loss(batch, batch_idx))
        self.optimizers().step()


class WithLBFGS(Steps):
    def configure_optimizers(self):
        return torch.optim.LBFGS(self.parameters(), lr=0.1, max_iter=2, line_search_fn="strong_wolfe")


def scaler(**settings):
    # The first steps overflow at this scale, and are skipped.
    return lambda: {"plugins": MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 2.0**19)), **settings}


def compile_module(module):
    return torch.compile(module, backend="aot_eager")


def with_bf16_convolutions(module):
    """Such a module runs only under autocast."""
    for net in module.nets:
        net[0].bfloat16().requires_grad_(False)
    return module


def compile_members(module):
    for net in module.nets:
        net.compile(backend="aot_eager")
    return module


class Setting(NamedTuple):
    trainer: Callable[[], dict] = dict
    step: tuple[type, ...] = ()
    base: type = Steps
    package: object = pl
    prepare: Callable = lambda module: module
    change: Callable = lambda module: module
    """Unlike `prepare`, it also applies to the module written by hand."""
    others: Callable[[], list] = list
    atol: float = 0.0


SETTINGS = {
    "plain": Setting(),
    "pytorch_lightning": Setting(package=pytorch_lightning),
    "accumulation": Setting(lambda: {"accumulate_grad_batches": 3}),
    "clipping": Setting(lambda: {"gradient_clip_val": 0.1}),
    "bf16-mixed": Setting(lambda: {"precision": "bf16-mixed"}),
    "bf16-true": Setting(lambda: {"precision": "bf16-true"}),
    "bf16-mixed, bf16 layers": Setting(lambda: {"precision": "bf16-mixed"}, change=with_bf16_convolutions),
    "float64": Setting(lambda: {"precision": "64-true"}),
    "scaler": Setting(scaler()),
    "scaler, accumulation, clipping": Setting(scaler(accumulate_grad_batches=2, gradient_clip_val=0.5)),
    "compiled module": Setting(prepare=compile_module, atol=1e-5),
    "compiled members": Setting(prepare=compile_members, atol=1e-5),
    "compiled, no batch_idx": Setting(step=(NoBatchIndex,), prepare=compile_module, atol=1e-5),
    "weight averaging": Setting(others=lambda: [WeightAveraging(avg_fn=get_ema_avg_fn(0.7))]),
    "dict result": Setting(step=(ReturnsDict,)),
    "None result": Setting(step=(SkipsSomeBatches,)),
    "no batch_idx": Setting(step=(NoBatchIndex,)),
    "manual optimisation": Setting(step=(Manual,)),
    "manual optimisation, scaler": Setting(scaler(), step=(Manual,)),
    "LBFGS": Setting(lambda: {"limit_train_batches": 2}, base=WithLBFGS),
}


def train(setting, callbacks=(), by_hand=(), prepare=True):
    module = module_class(*setting.step, *by_hand, EvaluationSteps, setting.base, setting.package.LightningModule)()
    trainer = make_trainer(*setting.others(), *callbacks, package=setting.package, max_epochs=2, **setting.trainer())
    setting.change(module)
    trainer.fit(setting.prepare(module) if prepare else module, loader(), loader(10, seed=1))
    return weights(module)


@functools.cache
def without_a_method(setting):
    return train(setting, prepare=False)


IN_16_BITS = [setting for setting in SETTINGS if "bf16" in setting or "scaler" in setting]
CHANGE_THE_OPTIMIZERS_STEP = ["accumulation", "weight averaging", "None result", "manual optimisation, scaler", "LBFGS"]


MORE_WAYS_TO_COMPILE = ("compiled members", "compiled, no batch_idx")


@matrix(
    name=(CALLBACKS, []),
    setting=(SETTINGS, ["plain"]),
    also=[
        *(("AdversarialTraining", name) for name in SETTINGS if name not in MORE_WAYS_TO_COMPILE),
        *(("SpectralClip, functions", setting) for setting in CHANGE_THE_OPTIMIZERS_STEP),
        *((name, "accumulation") for name in ("LOTOS, functions", "SoftEquivariance", "GAL")),
        ("stacked", "scaler, accumulation, clipping"),
        ("SoftEquivariance", "LBFGS"),
    ],
    without=[(name, setting) for name, row in CALLBACKS.items() if row.atol for setting in IN_16_BITS],
)
def test_same_weights_as_by_hand(name, setting):
    torch.compiler.reset()
    if setting in CALLBACKS[name].refuses:
        with pytest.raises((ValueError, RobustnessWarning), match=r"LBFGS|frozen"):
            train(SETTINGS[setting], CALLBACKS[name].build())
        return
    row, setting = CALLBACKS[name], SETTINGS[setting]
    if row.atol and setting.base is WithLBFGS:  # its line search branches on differences of float32's rounding
        setting = setting._replace(trainer=lambda: {**SETTINGS["LBFGS"].trainer(), "precision": "64-true"})
    atol = max(setting.atol, row.atol * (1e-7 if setting.trainer().get("precision") == "64-true" else 1))
    with row.while_compared():
        expected = train(setting, by_hand=row.by_hand, prepare=False)
        assert_same(train(setting, row.build()), expected, atol)
    assert largest_gap(expected, weights(Plain())) > 1e-3
    if row.by_hand:
        without = without_a_method(setting)
        assert largest_gap(*({k: v for k, v in w.items() if "weight" in k} for w in (expected, without))) > 1e-3


@pytest.mark.skipif(not shutil.which("g++"), reason="torch.compile's default backend needs a C++ compiler")
@pytest.mark.slow
def test_the_default_compile_backend():
    """In float64, since its kernels round in their own way and training amplifies that."""
    torch.compiler.reset()
    row = CALLBACKS["stacked"]
    setting = Setting(lambda: {"limit_val_batches": 0, "precision": "64-true"}, prepare=torch.compile)
    assert_same(train(setting, row.build()), train(setting, by_hand=row.by_hand, prepare=False), atol=1e-10)


@functools.cache
def stacked_in(order):
    callbacks = CALLBACKS["stacked"].build()
    return train(Setting(), [callbacks[index] for index in order])


@matrix(order=(list(itertools.permutations(range(5)))[14::21], [(4, 3, 2, 1, 0)]))
def test_callbacks_combine_in_any_order(order):
    assert_same(stacked_in(order), stacked_in((0, 1, 2, 3, 4)))


@pytest.mark.parametrize("strategy", ["FSDPStrategy", "DeepSpeedStrategy"])
@pytest.mark.parametrize("name", CALLBACKS)
def test_strategies_that_cannot_be_right_are_refused_before_the_first_step(name, strategy):
    # The real ones need a GPU, so this stand-in is registered as a subclass of theirs.
    stand_in = getattr(pl.strategies, strategy).register(type("StandIn", (SingleDeviceStrategy,), {}))
    trainer = make_trainer(*CALLBACKS[name].build(), strategy=stand_in(), plugins=pl.plugins.Precision())
    with pytest.raises(ValueError, match=f"cannot run under {strategy}.*ModelParallelStrategy"):
        trainer.fit(Plain(), loader(), loader())
    assert trainer.global_step == 0


@pytest.mark.parametrize("name", CALLBACKS)
def test_steps_that_fetch_their_own_batches_are_refused(name):
    class Fetches(Plain):
        def training_step(self, dataloader_iter):
            raise AssertionError

        validation_step = training_step

    with pytest.raises(ValueError, match="dataloader_iter"):
        make_trainer(*CALLBACKS[name].build()).fit(Fetches(), loader(), loader())


@matrix(name=(CALLBACKS, []), fails=([False, True], [True]), also=[("LOTOS", False)])
def test_nothing_stays_on_the_module_or_the_optimiser(name, fails):
    class MayFail(Steps, pl.LightningModule):
        def training_step(self, batch, batch_idx):
            if fails and batch_idx == 2:
                raise ArithmeticError
            return self.loss(batch, batch_idx)

    module, trainer = MayFail(), make_trainer(*CALLBACKS[name].build())
    if fails:
        with pytest.raises(ArithmeticError):
            trainer.fit(module, loader(), loader())
    else:
        trainer.fit(module, loader(), loader())
    assert not {"training_step", "validation_step", "manual_backward"} & vars(module).keys()
    assert not trainer.optimizers[0]._optimizer_step_post_hooks
