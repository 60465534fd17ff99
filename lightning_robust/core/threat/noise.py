"""Random numbers that belong to a sample, whatever its batch, position or rank.

Each sample's bytes key a counter-based generator (the SplitMix64 mixing function), all in tensor operations. No global
random state is read or changed.
"""

import hashlib
import math

import torch
from torch import Tensor

from lightning_robust.core.slabs import slabs_of, split_into_slabs

_GOLDEN = 0x9E3779B97F4A7C15 - 2**64
_ROUNDS = ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64))
_BITS = 23  # with the half added below, the most that float32 keeps strictly between 0 and 1


def derive_seed(*parts: int) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=7).digest(), "big")


def uniform_per_sample(x: Tensor, count: int, seed: int | Tensor) -> Tensor:
    """`(B, count)` float32 numbers, uniform on (0, 1). Row `i` depends only on `x[i]` and `seed`."""
    return uniform_from_keys(sample_keys(x), count, seed)


def sample_keys(x: Tensor) -> Tensor:
    """`(B, 1)` hashes of the samples, for code that draws many times."""
    return torch.cat([_hashes(slab) for slab in split_into_slabs(x)])


def uniform_from_keys(keys: Tensor, count: int, seed: int | Tensor) -> Tensor:
    states, counter = _mix(keys + seed), _counter(count, keys.device)
    uniform = states.new_empty(len(states), count, dtype=torch.float32)
    for slab in slabs_of(uniform):
        uniform[slab] = _top_bits(_mix(states[slab] + counter), _BITS)
    return uniform.add_(0.5).div_(2**_BITS)


def normal_from_uniform(uniform: Tensor) -> Tensor:
    """Standard normal numbers. `torch.special.ndtri` gives the same, but not on MPS."""
    return (2 * uniform).sub_(1).erfinv_().mul_(math.sqrt(2))


def _hashes(x: Tensor) -> Tensor:
    words = x.reshape(len(x), -1).float().contiguous().view(torch.int32).long()
    return _mix(words.add_(_counter(words.shape[1], x.device))).sum(dim=1, keepdim=True)


def _counter(count: int, device: torch.device) -> Tensor:
    return torch.arange(1, count + 1, device=device) * _GOLDEN


def _mix(state: Tensor) -> Tensor:
    for shift, multiplier in _ROUNDS:
        state.bitwise_xor_(_top_bits(state, 64 - shift)).mul_(multiplier)
    return state.bitwise_xor_(_top_bits(state, 33))


def _top_bits(state: Tensor, count: int) -> Tensor:
    return (state >> (64 - count)).bitwise_and_(2**count - 1)  # the mask undoes sign extension
