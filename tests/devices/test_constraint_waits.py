"""Between full clips, a step of the callbacks that move the weights waits for the device at most three times."""

from contextlib import ExitStack

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision
from torch import nn

from lightning_robust.callbacks import LOTOS, SoftEquivariance, SpectralClip
from lightning_robust.symmetry import Schedule
from tests.devices.simulator import counting_waits
from tests.support import CLASSES, TrainOnly, loader, make_trainer

slow = pytest.mark.slow

# Each with its number of waits. Several vectors of a layer are sorted on the host: there and back, once for all layers.
METHODS = {
    "SpectralClip": (0, lambda: SpectralClip(0.5, log_layers=True)),
    "SpectralClip, alone": (0, lambda: SpectralClip(0.5, batch_norm="alone")),
    "SpectralClip, paired": (0, lambda: SpectralClip(0.5, batch_norm="paired")),
    "LOTOS, defaults": (0, LOTOS),
    "LOTOS": (0, lambda: LOTOS(mal=0.1, max_norm=0.5)),
    "LOTOS, k=3": (2, lambda: LOTOS(mal=0.1, k=3, max_norm=0.5, layers=["Conv2d", "Linear"])),
    "LOTOS, k=3, no clipping": (2, lambda: LOTOS(mal=0.1, k=3, max_norm=None)),
    "softness": (0, lambda: SoftEquivariance("C4", softness=0.3)),
    "cutoff": (0, lambda: SoftEquivariance("SO(2)", cutoff=1.0)),
    "max_error": (0, lambda: SoftEquivariance("D4", max_error=0.05)),
    "max_error, between pixels": (0, lambda: SoftEquivariance("C8", max_error=0.2)),
    "max_error, infinite group": (0, lambda: SoftEquivariance("SO(2)", max_error=0.05)),
    "max_error, near rounding": (0, lambda: SoftEquivariance("C4", max_error=1e-4)),
}
QUICK = ("SpectralClip", "LOTOS, k=3", "max_error")


class Deep(TrainOnly):
    def __init__(self, depth):
        super().__init__()

        def block(channels):
            return nn.Conv2d(channels, 2, 3, padding=1), nn.BatchNorm2d(2), nn.Tanh()

        def member():
            blocks = [layer for channels in (1, *[2] * (depth - 1)) for layer in block(channels)]
            return nn.Sequential(*blocks, nn.AvgPool2d(2), nn.Flatten(), nn.Linear(8, CLASSES))

        self.nets = nn.ModuleList([member(), member()])


class AroundEachBatch(pl.Callback):
    """Put it first. It counts until the module's own hook, which follows those of all callbacks."""

    def __init__(self):
        self.counts, self.stack = [], ExitStack()

    def on_train_batch_start(self, trainer, pl_module, *_):
        self.counts.append(self.stack.enter_context(counting_waits()))
        pl_module.on_train_batch_end = lambda *_: self.stack.close()


def waits_of_batches(on_device, callbacks, depth, batches=3, **settings):
    counter = AroundEachBatch()
    with counter.stack:
        make_trainer(counter, *callbacks, **on_device(), **settings).fit(Deep(depth), loader(4 * batches, 4))
    return counter.counts


@pytest.mark.parametrize("depth", [1, pytest.param(3, marks=slow)])
@pytest.mark.parametrize("name", [name if name in QUICK else pytest.param(name, marks=slow) for name in METHODS])
def test_a_step_between_full_clips(gpu, on_device, name, depth):
    expected, build = METHODS[name]
    first, between, _ = waits_of_batches(on_device, [build()], depth)
    assert between.total() == expected, between
    assert isinstance(build(), SoftEquivariance) or first.total() > 3  # or nothing was counted


@slow
def test_all_three_together(gpu, on_device):
    callbacks = [
        SpectralClip(0.5, layers="Linear"),
        LOTOS(mal=0.1, k=2, max_norm=0.5, clip_layers="Conv2d"),
        SoftEquivariance("C4", max_error=0.05),
    ]
    between = waits_of_batches(on_device, callbacks, 2)[1]
    assert between.total() == 2, between


@slow
@pytest.mark.parametrize("setting", ["softness", "max_error"])
def test_a_schedule_sends_one_filter_for_all_layers_in_an_epoch(gpu, on_device, setting):
    callback = SoftEquivariance("C4", **{setting: Schedule(0.61, 0.21, 2)})
    counts = waits_of_batches(on_device, [callback], 3, batches=2, max_epochs=3)
    assert [waits.total() for waits in counts] == ([0, 0, 1, 0, 1, 0] if setting == "softness" else [0] * 6)


@slow
def test_the_scale_of_a_gradient_scaler_is_not_read(sim, on_device):
    plugin = MixedPrecision("16-mixed", "sim", torch.amp.GradScaler("sim", 4.0))
    between = waits_of_batches(on_device, [SpectralClip(0.5)], 1, plugins=plugin)[1]
    assert between.total() == 0, between
