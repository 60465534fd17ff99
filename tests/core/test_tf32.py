"""TF32's rounding is not taken for a trait of the user's step."""

import torch

from lightning_robust.callbacks import RobustnessMonitor
from lightning_robust.core.precision import without_tf32
from lightning_robust.metrics import CleanAccuracy
from tests.devices.tf32 import convolutions_use_tf32
from tests.support import TrainOnly, loader, make_trainer


def test_a_step_does_not_seem_to_mix_its_samples():
    class Normalises(TrainOnly):
        def forward(self, x):
            """A GPU picks its kernels by the batch size."""
            return super().forward(x) * (1 + 0.01 * (len(x) > 4) * convolutions_use_tf32())

        def test_step(self, batch, batch_idx):
            return self.loss((2 * batch[0] - 1, batch[1]), batch_idx)

    monitor = RobustnessMonitor({"clean": CleanAccuracy()})
    assert convolutions_use_tf32()
    assert make_trainer(monitor).test(Normalises(), loader(8), verbose=False)  # a warning would be an error


def test_a_model_that_sets_cudnns_flags_does_not_switch_it_on_again():
    with without_tf32(), torch.backends.cudnn.flags(enabled=True, benchmark=True):
        assert not convolutions_use_tf32()
    assert convolutions_use_tf32()
