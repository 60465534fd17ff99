import os
import threading
import traceback

import pytest
import torch
from torch import nn

from lightning_robust.core.precision import without_tf32
from tests.devices.tf32 import EmulatedTF32, convolutions_use_tf32, products_in_tf32, products_use_tf32

backends = torch.backends
HAS_NEW_SETTINGS = hasattr(backends.cudnn, "conv")

OLD_WAYS = [
    "pass",
    "backends.cudnn.allow_tf32 = False",
    "backends.cudnn.allow_tf32 = backends.cuda.matmul.allow_tf32 = True",
    "torch.set_float32_matmul_precision('high')",
    "torch.set_float32_matmul_precision('medium')",
]
NEW_WAYS = [
    "backends.fp32_precision = 'tf32'",
    "backends.fp32_precision = 'bf16'",
    "backends.fp32_precision = 'ieee'; backends.cudnn.conv.fp32_precision = 'tf32'",
    "backends.cudnn.fp32_precision = 'tf32'; backends.cudnn.rnn.fp32_precision = 'ieee'",
    "backends.cuda.matmul.fp32_precision = 'tf32'; backends.mkldnn.conv.fp32_precision = 'bf16'",
    "torch.set_float32_matmul_precision('medium'); backends.cuda.matmul.fp32_precision = 'none'",
]


def operator_settings():
    owners = [backends.cudnn.conv, backends.cudnn.rnn, backends.cuda.matmul]
    return [o.fp32_precision for o in (*owners, backends.mkldnn.conv, backends.mkldnn.rnn, backends.mkldnn.matmul)]


def all_that_can_be_seen():
    """Also what a later change of `backends.fp32_precision` would reach."""
    seen = []
    for flag in (
        "backends.cudnn.allow_tf32",
        "backends.cuda.matmul.allow_tf32",
        "torch.get_float32_matmul_precision()",
    ):
        try:
            seen.append(eval(flag))
        except RuntimeError:
            seen.append("mixed")
    if HAS_NEW_SETTINGS:
        for precision in ("ieee", "tf32", "none", backends.fp32_precision):
            backends.fp32_precision = precision
            seen.append((precision, backends.cudnn.fp32_precision, backends.mkldnn.fp32_precision, operator_settings()))
    return seen


@without_tf32()
def check_inside_and_raise():
    with without_tf32(), backends.cudnn.flags(enabled=False, allow_tf32=False):  # as some models do
        assert not convolutions_use_tf32()
    assert (backends.cudnn.allow_tf32, backends.cuda.matmul.allow_tf32) == (False, False)
    assert (convolutions_use_tf32(), products_use_tf32()) == (False, False)
    assert torch.get_float32_matmul_precision() == "highest"
    assert not HAS_NEW_SETTINGS or set(operator_settings()) == {"ieee"}
    raise KeyError


def check_setting(way):
    exec(way)
    before = all_that_can_be_seen()
    with pytest.raises(KeyError):
        check_inside_and_raise()
    assert all_that_can_be_seen() == before


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("way", OLD_WAYS + NEW_WAYS * HAS_NEW_SETTINGS)
def test_it_is_off_inside_and_as_the_user_set_it_afterwards(way):
    if not (child := os.fork()):  # since torch has no way back to the settings that it starts with
        try:
            check_setting(way)
            os._exit(0)
        except BaseException:
            traceback.print_exc()
        os._exit(1)
    assert os.waitpid(child, 0)[1] == 0


def test_it_stays_off_until_the_last_thread_has_left():
    entered, may_leave = threading.Event(), threading.Event()

    def stay():
        with without_tf32():
            entered.set()
            may_leave.wait()

    with without_tf32():
        (thread := threading.Thread(target=stay)).start()
        entered.wait()
    is_on_meanwhile = convolutions_use_tf32()
    may_leave.set()
    thread.join()
    assert (is_on_meanwhile, convolutions_use_tf32(), backends.cudnn.allow_tf32) == (False, True, True)


@pytest.mark.parametrize("make", [lambda: nn.Conv1d(8, 8, 3), lambda: nn.Linear(8, 8)], ids=["conv", "linear"])
def test_emulated_tf32_rounds_both_passes_only_outside(make):
    def passes():
        outputs = layer(x)
        return outputs, torch.autograd.grad(outputs.sum(), x)[0]

    layer, x = make(), torch.rand(2, 8, 8, requires_grad=True)
    expected = passes()
    with products_in_tf32(), EmulatedTF32():
        with without_tf32():
            exact = passes()
        rounded = passes()
    for reference, same, other in zip(expected, exact, rounded, strict=True):
        assert torch.equal(same, reference)
        assert 1e-5 < (other - reference).abs().max() < 2e-3
