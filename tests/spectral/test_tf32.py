"""Clipping on a GPU that rounds the factors of its convolutions and matrix products to TF32."""

import copy

import pytest
from torch import nn

from lightning_robust.spectral import LayerOperator, clip_norm, deflate_top, estimate_singular
from tests.devices.tf32 import EmulatedTF32, products_in_tf32
from tests.support import assert_same, true_norm

SHAPE = (2, 6, 6)


def test_a_full_clip_does_not_round():
    layer = nn.Conv2d(2, 2, 3, padding=1)
    clip_norm(LayerOperator(exact := copy.deepcopy(layer), SHAPE), 0.3)
    with products_in_tf32(), EmulatedTF32() as device:
        clip_norm(LayerOperator(layer, SHAPE), 0.3)
    assert device.exact > 0
    assert_same(layer.weight, exact.weight)


def test_rounded_steps_still_converge():
    layer = nn.Conv2d(2, 2, 3, padding=1)
    operator, limit = LayerOperator(layer, SHAPE), 0.9 * true_norm(layer, SHAPE)
    vectors = estimate_singular(operator).vectors
    with products_in_tf32(), EmulatedTF32() as device:
        for _ in range(60):
            vectors = deflate_top(operator, vectors, limit).vectors
    assert device.rounded > 0
    assert true_norm(layer, SHAPE) == pytest.approx(limit, rel=0.01)
