"""The checks that attacks make on themselves are misled neither by TF32 nor by a guess."""

import copy
import logging

import pytest
import torch

from lightning_robust import nets
from lightning_robust.attacks import PGD, Square, Triage
from lightning_robust.fastpath import rewrites
from tests.devices.simulator import counting_waits
from tests.devices.tf32 import EmulatedTF32, convolutions_use_tf32, products_in_tf32, products_use_tf32
from tests.support import assert_same, fitted, samples, small_cnn


@pytest.fixture
def messages(caplog, monkeypatch):
    monkeypatch.setattr("lightning_robust.attacks._ball_attack._FAST_PATH_THRESHOLD", 0)
    caplog.set_level(logging.DEBUG, "lightning_robust.attacks")
    return lambda: caplog.messages


def test_tf32_does_not_fail_the_self_check(device, messages):
    model, x = nets.resnet20().to(device), torch.rand(4, 3, 16, 16).to(device)
    model(x)
    y = model.eval()(x).argmax(dim=1)
    with products_in_tf32(), EmulatedTF32() as emulation:
        PGD(8 / 255, steps=1, early_stop=False)(model, x, y)
        assert (convolutions_use_tf32(), products_use_tf32()) == (True, True)
    assert messages() == ["The attack takes the fast path."]
    assert emulation.rounded > 0 < emulation.exact


def test_tf32_does_not_send_triage_to_a_black_box_search(device, monkeypatch):
    model, searches = fitted(small_cnn()).eval().to(device), []
    search = Square._search
    monkeypatch.setattr(Square, "_search", lambda *arguments: searches.append(1) or search(*arguments))
    with products_in_tf32(), EmulatedTF32():
        Triage(0.002)(model, *(tensor.to(device) for tensor in samples(8)))
    assert not searches


def test_the_self_check_adds_no_wait(gpu, model, messages):
    def waits_of(tuned):
        with counting_waits() as waits:
            PGD(0.1, 2, tuned=tuned).for_training(0, 0)(model, x, y)
        return waits.total()

    model, (x, y) = copy.deepcopy(model).to(gpu), (tensor.to(gpu) for tensor in samples(8))
    assert waits_of(tuned=False) >= waits_of(tuned=True)
    assert messages() == ["The attack takes the fast path."]


@pytest.mark.parametrize("in_training", [False, True])
def test_a_wrong_fast_path_leaves_no_mark_on_the_result(device, model, messages, monkeypatch, in_training):
    def attacked(tuned):
        attack = PGD(0.1, 3, tuned=tuned)
        return (attack.for_training(0, 0) if in_training else attack)(model, x, y).cpu()

    convolve = rewrites._FrozenConvolution.convolve
    monkeypatch.setattr(rewrites._FrozenConvolution, "compiled", lambda self: None)
    monkeypatch.setattr(rewrites._FrozenConvolution, "convolve", lambda self, x: -convolve(self, x))
    model, (x, y) = copy.deepcopy(model).to(device), (tensor.to(device) for tensor in samples(8))
    assert_same(attacked(tuned=True), attacked(tuned=False), atol=1e-6)
    assert "other logits or gradients" in messages()[-1]
