"""The simulated device refuses and counts what a GPU would, or the tests that run on it could not fail."""

from pathlib import Path

import pytest
import torch

from tests.devices.simulator import counting_waits, like_mps
from tests.support import assert_same, samples, small_cnn

HERE = str(Path(__file__))

REFUSED = {
    "adding a CPU vector": lambda x: x + torch.ones(4),
    "joining with one": lambda x: torch.cat([x, torch.ones(4)]),
    "writing into one": lambda x: torch.zeros(()).add_(x[0]),
    "indexing one": lambda x: torch.ones(4)[x > 1],
    "numpy": lambda x: x.numpy(),
    "a CPU generator": lambda x: x.normal_(generator=torch.Generator()),
}

WAITS = {
    "item": (1, lambda x: x.sum().item()),
    "bool": (1, lambda x: bool(x.any())),
    "tolist": (1, lambda x: x.tolist()),
    "nonzero": (1, lambda x: x.nonzero()),
    "a mask as index": (1, lambda x: x[x > 1]),
    "a list as index": (1, lambda x: x[[0, 1]]),
    "a constant from the host": (1, lambda x: x.new_tensor([1, 2])),
    "allclose": (1, lambda x: torch.allclose(x, x)),
    "eigh": (1, lambda x: torch.linalg.eigh(x.diag())),
    "a backward pass that reads": (2, lambda x: x.requires_grad_()[x > 1].sum().backward()),
    "arithmetic": (0, lambda x: torch.where(x > 1, x * 2, 0.5)[x.argsort()].add(torch.tensor(1.0))),
}


def test_passes_give_the_bits_of_the_cpu(sim):
    def gradient(model, x):
        return torch.autograd.grad(model(x.requires_grad_()).square().sum(), x)[0]

    model, x = small_cnn().eval(), samples(8)[0]
    expected, found = gradient(model, x.clone()), gradient(model.to(sim), x.to(sim))
    assert found.device == sim
    assert_same(found.cpu(), expected)


@pytest.mark.parametrize("name", REFUSED)
def test_mixing_devices_is_refused(sim, name):
    REFUSED[name](torch.arange(4.0))
    with pytest.raises((RuntimeError, TypeError), match=r"device|sim"):
        REFUSED[name](torch.arange(4.0, device=sim))


def test_it_has_random_numbers_of_its_own(sim):
    before = torch.get_rng_state()
    assert not torch.equal(torch.rand(4, device=sim), torch.rand(4, device=sim))
    assert torch.equal(torch.get_rng_state(), before)
    assert_same(*(torch.rand(4, device=sim, generator=torch.Generator(sim).manual_seed(1)).cpu() for _ in range(2)))


def test_like_mps_it_has_no_float64_and_no_ndtri(sim):
    x = torch.full((2,), 0.5, device=sim)
    with like_mps():
        with pytest.raises(TypeError, match="float64"):
            x.double()
        with pytest.raises(NotImplementedError, match="ndtri"):
            torch.special.ndtri(x)
    assert torch.special.ndtri(x.double()).tolist() == [0, 0]


@pytest.mark.parametrize("name", WAITS)
def test_waits_are_counted(sim, name):
    expected, call = WAITS[name]
    x = torch.arange(4.0, device=sim)
    with counting_waits(HERE) as waits, counting_waits() as in_library:
        call(x)
    assert (waits.total(), in_library.total()) == (expected, 0)
