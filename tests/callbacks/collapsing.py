"""A module whose gradients become misleading at a chosen step, to try the watch in every position of a run."""

import copy
import functools
import warnings

import lightning.pytorch as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_robust import RobustnessWarning
from lightning_robust.callbacks import FastAdversarialTraining
from tests.contracts.rows import module_class
from tests.contracts.two_ranks import SETTINGS, whole_weights
from tests.support import fitted, make_trainer, samples, small_cnn

EPS = 0.02
DOUBTFUL, COLLAPSED = 0.8, 20.0  # gains at which about 68% and 0% withstand PGD, against 85%


@functools.cache
def trained_cnn():
    torch.manual_seed(0)
    return fitted(small_cnn())


def on_grid(count=128, batch_size=16):
    x, y = samples(count)
    return DataLoader(TensorDataset((4 * x).round().clamp(1, 3) / 4, y), batch_size)


class Collapses(pl.LightningModule):
    """The buffer `gain` magnifies any move from the data's grid, and above 1 turns the gradient on the grid around."""

    def __init__(self, gains=()):
        """`gains` holds new values by the step that they come after."""
        super().__init__()
        self.nets, self.gains = nn.ModuleList([copy.deepcopy(trained_cnn())]), dict(gains)
        self.register_buffer("gain", torch.tensor(self.gains.get(0, 0.0)))
        self.history, self.validated = {}, []

    def forward(self, x):
        move = torch.sin(8 * torch.pi * x) / (8 * torch.pi)
        return self.nets[0](x + self.gain * (move - 2e-4 * torch.tanh(move / 1e-4)))

    def training_step(self, batch, batch_idx):
        return nn.functional.cross_entropy(self(batch[0]), batch[1])

    def on_before_optimizer_step(self, optimizer):
        if self.global_step + 1 in self.gains:
            self.gain.fill_(self.gains[self.global_step + 1])

    def on_train_batch_start(self, batch, batch_idx):
        self.history[self.global_step] = whole_weights(self)

    def validation_step(self, batch, batch_idx):
        self.validated.append(whole_weights(self))
        # Like clean accuracy, it favours late and collapsed weights.
        self.log("score", self.global_step + 100 * self.gain, sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.001)


def fit(module, *callbacks, data=None, checkpoint=None, **settings):
    """The trainer and our warnings. An epoch has 8 steps."""
    trainer = make_trainer(*callbacks, **({"max_epochs": 5, "num_sanity_val_steps": 0} | settings))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer.fit(module, on_grid() if data is None else data, on_grid(4), ckpt_path=checkpoint)
    return trainer, [str(warning.message) for warning in caught if warning.category is RobustnessWarning]


def on_two_ranks(setting, folder):
    """The run is saved while in doubt, and resumed. Only the first rank's samples are on the grid, and so collapse."""
    settings, mixins = SETTINGS[setting]
    rank, kind = torch.distributed.get_rank(), module_class(*mixins, Collapses)
    x, y = on_grid().dataset.tensors
    y[16:32] = -100 if rank else y[16:32]
    data = DataLoader(TensorDataset(x + 0.001 * rank, y), 16)
    common = {"data": data, "devices": 2, "use_distributed_sampler": False}

    first = kind()
    saver = pl.callbacks.ModelCheckpoint(folder, monitor="score", mode="max")
    trainer, _ = fit(first, FastAdversarialTraining(EPS), saver, max_epochs=1, **common, **settings())
    sound = whole_weights(first)
    first.gains, trainer.fit_loop.max_epochs = {12: DOUBTFUL}, 2
    trainer.fit(first, data, on_grid(4))

    module, callback = kind({20: COLLAPSED}), FastAdversarialTraining(EPS)
    saver, path = pl.callbacks.ModelCheckpoint(folder, monitor="score", mode="max"), saver.best_model_path
    trainer, messages = fit(module, callback, saver, checkpoint=path, **common, **settings())
    return {
        "step": trainer.global_step,
        "weights": whole_weights(module),
        "sound": sound,
        "messages": messages,
        "gap": trainer.callback_metrics["train/fast/gap"].item(),
        "best": saver.best_model_path,
    }
