"""A group's constants stay on the CPU under a default device, such as `meta` while a large model is built."""

import torch
from torch import nn

from lightning_robust.callbacks import LOTOS, SoftEquivariance, SpectralClip
from lightning_robust.symmetry import Group, _group, _representation, _soften, _spectrum, soften
from tests.support import assert_same


def forget_constants():
    for cached in (
        _group._named,
        _representation._named,
        _spectrum.spectrum_of,
        _soften._error_bound,
        _soften._projector,
    ):
        cached.cache_clear()


def test_settings_that_were_made_under_meta_work():
    def build():
        forget_constants()
        swap = Group(finite_generators=[[[0, 1], [1, 0]]])
        callback = SoftEquivariance("C8", max_error=0.1, targets={"weight": "grid(3, 3) -> 2S+V"})
        return swap.order, callback, SpectralClip(), LOTOS(k=2)

    def softened(callback):
        torch.manual_seed(0)
        soften(layer := nn.Linear(9, 4), callback.group, max_error=0.1, targets=callback.targets)
        return layer.weight

    with torch.device("meta"):
        order, callback, *_ = build()
    assert order == 2
    assert_same(softened(callback), softened(build()[1]))
