"""Logits and input gradients for the search loop, by the plain path or by the fast path, which checks itself."""

import logging
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import NamedTuple, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from lightning_robust.attacks._objective import Objective
from lightning_robust.core.errors import warn
from lightning_robust.core.logits import differs
from lightning_robust.core.precision import without_tf32
from lightning_robust.core.probe.blur import Blur
from lightning_robust.core.probe.call_trace import CallTrace
from lightning_robust.core.probe.probed_model import ProbedModel
from lightning_robust.core.rows import on_rows
from lightning_robust.core.sharding import owning_module
from lightning_robust.core.speculation import can_skip, rarely
from lightning_robust.core.threat.free_entries import FreeEntries
from lightning_robust.core.threat.space import at_least_float32
from lightning_robust.fastpath.rewrites import NoFastPath, Rewrites
from lightning_robust.fastpath.stand_ins import PlainStandIns

_log = logging.getLogger("lightning_robust.attacks")
_Result = TypeVar("_Result")

# Rounding can flip a ReLU or a max-pool's choice, so gradients agree less closely than logits do.
_GRADIENT_TOLERANCE = 0.02
_BFLOAT16_GRADIENT_TOLERANCE = 0.5
_MOST_DRAWS_IN_A_RUN = 2**40
_HAIR = 1e-4


class _FastPath(NamedTuple):
    user: object
    rewrites: Rewrites
    stand_ins: PlainStandIns


_fast_paths: WeakKeyDictionary[ProbedModel, _FastPath] = WeakKeyDictionary()


class DeadGradients:
    """Notes the samples that have a gradient of all zeros, or one that is not finite, while they are not `done`."""

    def __init__(self, done: Tensor) -> None:
        self._done, self._counts = done, torch.zeros_like(done, dtype=torch.int32)

    def note(self, dead: Tensor, rows: Tensor | None) -> None:
        rows = torch.arange(len(dead), device=dead.device) if rows is None else rows
        self._counts.index_add_(0, rows, (dead & ~self._done[rows]).int())

    def mask(self) -> Tensor:
        return self._counts > 0


class GradientOracle:
    """Starts on the plain path: the user's model as it is, with gradients for the input only.

    Where inputs stand for only some of the samples, `rows` says which. Gradients are 0 outside the `free` entries,
    so one that is dead on all of those counts as dead.
    """

    def __init__(self, probed: ProbedModel, free: FreeEntries | None = None) -> None:
        self.probed, self._free = probed, free
        self._rewrites: Rewrites | None = None
        self._stand_ins = PlainStandIns(None)
        self._bfloat16 = False
        self._blur: Blur | None = None
        self._draws = 0
        self.was_sped_up = False
        """If so, its logits only steer the search, and the user's model has to confirm them."""
        self.dead_gradients: DeadGradients | None = None
        """Set it to have them noted."""

    def allow_blur(self, x: Tensor) -> None:
        """Prepare for blurred gradients. Call it before `try_fast_path`."""

        def forward(inputs: Tensor) -> None:
            with self.probed.passing_gradients():
                self.probed.forward(inputs)

        blur = Blur(self.probed.model, forward, x)
        self._blur = blur if blur.batch_axes else None

    @without_tf32()  # its rounding alone would fail the check
    def try_fast_path(self, probe: Tensor, objective: Objective, compiles: bool, user: object = None) -> None:
        """Take the fast path if it gives the model's own logits and gradients on `probe`.

        A `user` that has checked it on an earlier slab of the batch gets the same one.
        """
        if user is not None and (known := _fast_paths.get(self.probed)) is not None and known.user is user:
            self._rewrites, self._stand_ins, self.was_sped_up = known.rewrites, known.stand_ins, True
            return
        trace = CallTrace()

        def traced(x: Tensor) -> Tensor:
            with self._stand_ins.in_use(), trace:
                return self.probed.forward(x)

        try:
            self._stand_ins = PlainStandIns(owning_module(self.probed.model))
            logits, _, gradient = self._differentiate(traced, probe, objective)
            if self._stand_ins.layers:
                logits, _, gradient = self._differentiate(self.probed.forward, probe, objective)
            self._rewrites = Rewrites(trace, compiles, fuses_relus=self._blur is None)
            fast_logits, _, fast_gradient = self._differentiate(self._forward, probe, objective)
            is_close = _relative_error(fast_gradient, gradient) <= _GRADIENT_TOLERANCE
            if rarely(differs(fast_logits, logits) | ~is_close):
                raise NoFastPath("the fast path gives other logits or gradients than the model")
        except Exception as reason:  # a fault of the model itself comes up again on the plain path
            self._fall_back(reason)
        else:
            self.was_sped_up = True
            if probe.is_cpu:  # elsewhere there are no slabs, and the check may only have been guessed
                _fast_paths[self.probed] = _FastPath(user, self._rewrites, self._stand_ins)
            _log.debug("The attack takes the fast path.")

    def try_bfloat16(self, probe: Tensor, objective: Objective) -> None:
        """Run under bfloat16 autocast if that keeps the direction of the gradient on `probe`."""
        *_, gradient = self._differentiate(self._forward, probe, objective)
        self._bfloat16 = self.was_sped_up = True
        *_, rough = self._or_plain(lambda: self._differentiate(self._forward, probe, objective))
        if not self._bfloat16 or rarely(_relative_error(rough, gradient) > _BFLOAT16_GRADIENT_TOLERANCE):
            self._bfloat16 = False
            warn("This model's bfloat16 gradients are not close to its real ones, so the attack uses the real ones.")

    def use_plain_path(self) -> None:
        _fast_paths.pop(self.probed, None)
        self._rewrites, self._stand_ins, self._bfloat16, self.was_sped_up = None, PlainStandIns(None), False, False

    @torch.no_grad()
    def logits(self, x: Tensor, rows: Tensor | None = None) -> Tensor:
        def one_pass(draw: int, chunk: slice) -> tuple[Tensor]:
            return (self._drawn(draw, x[chunk]),)

        with on_rows(rows):
            return self._averaged(one_pass, len(x))[0]

    @torch.no_grad()
    def logits_and_loss(self, x: Tensor, objective: Objective, rows: Tensor | None = None) -> tuple[Tensor, Tensor]:
        def one_pass(draw: int, chunk: slice) -> tuple[Tensor, Tensor]:
            logits = self._drawn(draw, x[chunk])
            return logits, self._loss(logits, objective[chunk], draw)

        with on_rows(rows):
            logits, loss = self._averaged(one_pass, len(x))
        return logits, loss

    def logits_and_gradient(self, x: Tensor, objective: Objective, rows: Tensor | None = None) -> tuple[Tensor, Tensor]:
        logits, _, gradient = self.loss_and_gradient(x, objective, rows)
        return logits, gradient

    def loss_and_gradient(
        self, x: Tensor, objective: Objective, rows: Tensor | None = None, blur: float = 0
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The logits, each sample's own loss, and its finite gradient. `blur` is a width for the ReLUs' gradients."""

        def one_pass(draw: int, chunk: slice) -> tuple[Tensor, Tensor, Tensor]:
            return self._differentiate(partial(self._drawn, draw), x[chunk], objective[chunk], draw, blur)

        with on_rows(rows):
            logits, loss, gradient = self._averaged(one_pass, len(x))
        if can_skip(dead := has_no_gradient(gradient)):
            return logits, loss, gradient
        if self.dead_gradients is not None:
            self.dead_gradients.note(objective.without_void(dead), rows)
        if self.probed.divisible and rarely(~gradient.isfinite()):
            gradient = self._mended(gradient, x, objective, rows, blur)
        return logits, loss, gradient.nan_to_num()

    def _mended(self, gradient: Tensor, x: Tensor, objective: Objective, rows: Tensor | None, blur: float) -> Tensor:
        """A root has no finite gradient at a black pixel, but has one a hair towards the sample's mean."""
        index = (~gradient.reshape(len(x), -1).isfinite().all(dim=1)).nonzero().squeeze(1)
        flat = x[index].reshape(len(index), -1)
        inside, aim = flat.lerp(flat.mean(dim=1, keepdim=True), _HAIR).view_as(x[index]), objective[index]

        def one_pass(draw: int, chunk: slice) -> tuple[Tensor]:
            return self._differentiate(partial(self._drawn, draw), inside[chunk], aim[chunk], draw, blur)[2:]

        with on_rows(rows), on_rows(index):
            return gradient.index_put((index,), self._averaged(one_pass, len(index))[0].to(gradient))

    def begin_run(self, number: int) -> None:
        """A sample's draws then do not depend on how many passes other samples have needed."""
        self._draws = number * _MOST_DRAWS_IN_A_RUN

    def _averaged(self, one_pass: Callable[[int, slice], tuple[Tensor, ...]], count: int) -> list[Tensor]:
        """The results for all chunks, as a mean over the draws that the gradient transform asks for."""

        def next_draw() -> list[Tensor]:
            self._draws += 1
            parts = self._or_plain(lambda: self.probed.chunks.map(partial(one_pass, self._draws), count))
            return list(parts[0] if len(parts) == 1 else map(torch.cat, zip(*parts, strict=True)))

        means = next_draw()
        for done in range(1, self.probed.gradient_transform.samples):
            means = [
                at_least_float32(mean) * (done / (done + 1)) + at_least_float32(new) / (done + 1)
                for mean, new in zip(means, next_draw(), strict=True)
            ]
        return means

    def _drawn(self, draw: int, x: Tensor) -> Tensor:
        transform = self.probed.gradient_transform.inputs
        x = x if transform is None else transform(x, draw)
        takes_any_size = self._rewrites is not None and not self._rewrites.has_torch_convolutions
        return self._forward(x) if takes_any_size else self.probed.chunks.padded(self._forward, x)

    def _forward(self, x: Tensor) -> Tensor:
        precision = torch.autocast(x.device.type, torch.bfloat16, cache_enabled=False) if self._bfloat16 else None
        with self._stand_ins.in_use(), precision or nullcontext(), self._rewrites or nullcontext():
            return self.probed.forward(x)

    def _differentiate(
        self, forward: Callable[[Tensor], Tensor], x: Tensor, objective: Objective, draw: int = 0, blur: float = 0
    ) -> tuple[Tensor, Tensor, Tensor]:
        x = x.detach().requires_grad_()
        blurring = self._blur.one_pass(blur) if blur and self._blur else nullcontext()
        with blurring, self.probed.passing_gradients():
            logits = forward(x)
        loss = self._loss(logits, replace(objective, blur=blur) if blur else objective, draw)
        if not loss.requires_grad:
            return logits.detach(), loss, torch.zeros_like(x)
        (gradient,) = torch.autograd.grad(loss.sum(), x, materialize_grads=True)
        return logits.detach(), loss.detach(), gradient.detach() if self._free is None else self._free.only(gradient)

    def _loss(self, logits: Tensor, objective: Objective, draw: int) -> Tensor:
        scores = self.probed.gradient_transform.scores
        return objective.loss(logits if scores is None or objective.keys is None else scores(objective.keys, draw))

    def _or_plain(self, compute: Callable[[], _Result]) -> _Result:
        if self._rewrites is not None or self._bfloat16:
            try:
                return compute()
            except Exception as reason:
                self._fall_back(reason)
        return compute()

    def _fall_back(self, reason: Exception) -> None:
        was_sped_up = self.was_sped_up  # what it found so far still has to be confirmed
        self.use_plain_path()
        self.was_sped_up = was_sped_up
        _log.debug("The attack takes the plain path: %s.", str(reason))


def has_no_gradient(gradient: Tensor) -> Tensor:
    """For each sample: whether its gradient is all zero, or is not finite."""
    largest = gradient.reshape(len(gradient), -1).abs().amax(dim=1)
    return (largest == 0) | ~largest.isfinite()


def _relative_error(value: Tensor, reference: Tensor) -> Tensor:
    value, reference = at_least_float32(value), at_least_float32(reference)
    return (value - reference).norm() / reference.norm().clamp(min=torch.finfo(reference.dtype).tiny)
