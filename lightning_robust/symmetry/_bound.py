"""How far one weight is from equivariant, and bringing that down to a limit.

The error is `max_g |W rho(g) - rho'(g) W|_F / |W|_F`, which bounds the layer's eta. A finite group is enumerated. For
an infinite one with orthogonal representations, integrating along `exp(t A)` puts `radius |L w| / |w|` above it.
"""

import math
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from lightning_robust.core.precision import float64_device
from lightning_robust.symmetry._grid import exact_permutations
from lightning_robust.symmetry._projector import cache_sized, equivariant_projector, map_blocks, to_blocks
from lightning_robust.symmetry._representation import Representation
from lightning_robust.symmetry._spectrum import constraint_squares, on_the_left

_LARGEST_ERROR = 2.0  # of orthogonal representations, by the triangle inequality
_LARGEST_COMPRESSED = 256
_NEGLIGIBLE = 1e-4


class ErrorBound:
    """For weights that map copies of `rep_in` to copies of `rep_out`."""

    def __init__(self, rep_in: Representation, rep_out: Representation) -> None:
        self._reps = rep_in, rep_out
        self._group = rep_in.group
        self._is_orthogonal = rep_in.is_orthogonal and rep_out.is_orthogonal
        self.exists = self._group.order is not None or (self._is_orthogonal and self._group.radius is not None)
        self.strict = equivariant_projector(rep_in, rep_out)
        self._permutations: list[Tensor] = []
        self._constants: dict[torch.device, list[list[Tensor]]] = {}
        for pixels, other in (self._reps, self._reps[::-1]):
            if pixels.grid_shape and other.name == "S" and not pixels.is_orthogonal:
                self._permutations = [p.argmax(dim=1) for p in exact_permutations(self._group, pixels.grid_shape)]

    def __call__(self, weight: Tensor) -> float:
        """Infinite if there is no bound."""
        return float(self._error(weight)) if self.exists else math.inf

    def shrunk(self, weight: Tensor, max_error: float) -> tuple[Tensor, Tensor | bool]:
        """The weight with just so much less of its non-equivariant part that its error is `max_error`.

        With it comes whether its dtype was too coarse for that. It never waits for a GPU.
        """
        if self._is_orthogonal and max_error >= _LARGEST_ERROR:
            return weight, False
        device, weight = weight.device, weight.to(float64_device(weight.device))
        blocks, project = self._compressed_blocks(weight), self.strict._on_blocks
        violation, length = _number(self._violation(blocks)), _number(blocks.norm())
        is_over = (violation > max_error * length) & (length < math.inf)
        if is_over is False:
            return weight.to(device), False
        exact = project(blocks)
        exact_length, rest_length = _number(exact.norm()), _number((blocks - exact).norm())

        def with_error(error: float) -> Tensor:
            share = error * exact_length / (violation**2 - (error * rest_length) ** 2) ** 0.5
            return map_blocks(weight, *self._reps, lambda part: project(part).lerp(part, share))

        # Rounding to the weight's dtype must not carry it over the limit again.
        lipschitz = _LARGEST_ERROR if self._group.order else (self._group.radius or 0) * float(self.strict.spectrum[-1])
        rounding = lipschitz * max(torch.finfo(weight.dtype).eps, 1e-12)
        if rounding < 1e-3 * max_error:
            return _either(is_over, with_error(max_error - rounding), weight).to(device), False
        result = weight
        for error in dict.fromkeys(share * max_error for share in (0.995, 0.98, 0.9, 0.7, 0.4, 0)):
            result = _either(is_over, with_error(error), result)
            is_over = is_over & ((reached := _number(self._error(result))) > max_error)
            if is_over is False:
                break
        return result.to(device), is_over & (reached > _NEGLIGIBLE)

    def _error(self, weight: Tensor) -> Tensor:
        blocks = self._compressed_blocks(weight)
        length = blocks.norm()
        error = torch.where(length > 0, self._violation(blocks) / length, 0)
        error = error.clamp(max=_LARGEST_ERROR) if self._is_orthogonal else error
        return torch.where(length < math.inf, error, math.inf)

    def _compressed_blocks(self, weight: Tensor) -> Tensor:
        bands = cache_sized(weight.detach(), *self._reps)
        return torch.cat([_compressed(to_blocks(band, *self._reps)) for band in bands])

    def _constants_on(self, device: torch.device) -> list[list[Tensor]]:
        """The matrices of each representation, and the permutations. Kept, since a copy to a GPU waits for it."""
        if device not in self._constants:
            matrices = [rep.generators if self._group.words is None else rep.finite_matrices for rep in self._reps]
            with torch.inference_mode(False):
                self._constants[device] = [[one.to(device) for one in kind] for kind in (*matrices, self._permutations)]
        return self._constants[device]

    def _violation(self, blocks: Tensor) -> Tensor:
        """The error before it is divided by the weight's length."""
        if self._group.words is not None:
            return self._largest_over_elements(blocks, self._group.words)
        source, target, _ = self._constants_on(blocks.device)
        squares = constraint_squares(blocks, list(zip(source, target, strict=True)))
        return (self._group.radius or math.inf) * squares.sum().sqrt()

    def _largest_over_elements(self, blocks: Tensor, words: list[tuple[int, ...]]) -> Tensor:
        source, target, permutations = self._constants_on(blocks.device)
        rows = blocks.flatten(1)
        gaps = [blocks.new_zeros(()), *((rows[:, order] - rows).norm() for order in permutations)]
        # `W rho(g)` and `rho'(g) W` each take one product from those of a word that is one letter shorter.
        right = left = {words[0]: blocks}
        for _, same_length in groupby(words[1:], len):
            right = {word: right[word[:-1]] @ source[word[-1]] for word in same_length}
            left = {word: on_the_left(target[word[0]], left[word[1:]]) for word in right}
            gaps += [(right[word] - left[word]).norm() for word in right]
        return torch.stack(gaps).max()


def _number(value: Tensor) -> Any:
    """A float where reading it is free, and otherwise the tensor. So a comparison gives a bool or a tensor."""
    return value.item() if value.is_cpu else value


def _either(flag: Tensor | bool, if_set: Tensor, otherwise: Tensor) -> Tensor:
    return (if_set if flag else otherwise) if isinstance(flag, bool) else torch.where(flag, if_set, otherwise)


def _compressed(blocks: Tensor) -> Tensor:
    """As many blocks as one has entries, which every linear map sends to the same total length as it does these."""
    rows = blocks.flatten(1)
    if rows.shape[1] > _LARGEST_COMPRESSED or len(rows) <= 16 * rows.shape[1]:
        return blocks
    return torch.linalg.qr(rows, mode="r").R.reshape(-1, *blocks.shape[1:])
