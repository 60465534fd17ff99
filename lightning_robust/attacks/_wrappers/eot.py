"""Expectation over transformation (Athalye et al., 2018)."""

import math
import random
from collections.abc import Callable

from torch import Tensor, nn

from lightning_robust.attacks._base import Attack, Outcome, threat_model_of
from lightning_robust.attacks._function import run_attack
from lightning_robust.attacks._wrappers.base import AttackWrapper
from lightning_robust.core.determinism import deterministic_resampling
from lightning_robust.core.errors import check_count, check_number, warn
from lightning_robust.core.guard import evaluation_guard, seed_global_generators
from lightning_robust.core.probe.probed_model import ProbedModel
from lightning_robust.core.threat.noise import derive_seed
from lightning_robust.core.threat.space import InputSpace, at_least_float32
from lightning_robust.symmetry import as_group
from lightning_robust.symmetry.internal import Action, Element
from lightning_robust.tasks import Task

_MOST_SAMPLES = 10_000


class EOT(AttackWrapper):
    """Runs `attack` on the mean of many passes: of a random model, or of randomly transformed inputs.

    The result is the untransformed input plus its perturbation. Every step is run, since one error may be luck.

    Args:
        attack: An attack of this library, such as `PGD` or `APGD`.
        samples: Passes at each step, up to 10,000. Without this wrapper, a random model gets 20.
        degrees: Rotate images by an angle that is uniform within this many degrees either way.
        transform: A differentiable function of a batch of pixels that draws from the global random state, such as
            torchvision's `RandomAffine`. It comes after the rotation.
        space: Replaces that of `attack`.
        seed: Replaces that of `attack`, and fixes the draws.
        task: Replaces that of `attack`. Targets are not transformed.

    Example:
        >>> import torch
        >>> from lightning_robust.attacks import PGD
        >>> model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 3))
        >>> EOT(PGD(eps=0.1, steps=2), degrees=30)(model, torch.rand(2, 1, 8, 8), torch.tensor([0, 1])).shape
        torch.Size([2, 1, 8, 8])
    """

    def __init__(
        self,
        attack: Attack,
        samples: int = 20,
        *,
        degrees: float = 0,
        transform: nn.Module | Callable[[Tensor], Tensor] | None = None,
        space: InputSpace | None = None,
        seed: int | None = None,
        task: Task | None = None,
    ) -> None:
        super().__init__(attack, space, seed, task)
        self._require_oracle()
        if transform is not None and (isinstance(transform, type) or not callable(transform)):
            raise TypeError(f"transform must be a function of a batch of pixels, got {transform!r}.")
        self.attack = self.attack.without_early_stop()
        self.samples = check_count("samples", samples, at_most=_MOST_SAMPLES)
        self.degrees = check_number("degrees", degrees, at_most=180)
        self.transform = transform
        if self._transforms and threat_model_of(self) is None:
            raise ValueError("To transform inputs, EOT needs attacks with one budget. Wrap each in an EOT of its own.")

    @property
    def _transforms(self) -> bool:
        return bool(self.degrees) or self.transform is not None

    def _check_inputs(self, x: Tensor) -> None:
        if self.degrees and self.task._output_form == "maps":
            raise ValueError("EOT(degrees=) would rotate the images and not their masks. Leave out degrees=.")
        if self.degrees and x.ndim < 3:
            raise ValueError(f"degrees= rotates images, and the inputs have shape {tuple(x.shape)}. Use transform=.")
        if self.degrees and (threat := threat_model_of(self)) is not None:
            threat.space._refuse_channels_last(x, "EOT(degrees=)")

    def _search(self, probed: ProbedModel, x: Tensor, y: Tensor) -> Outcome:
        if probed.gradient_transform.inputs is not None:
            raise ValueError("One EOT is inside another. Give a single one both degrees= and transform=.")
        if not probed.is_random and not self._transforms:
            warn("EOT has nothing to average: the model is not random in eval mode. Give it degrees= or transform=.")
        transformed = probed.with_gradient_transform(samples=self.samples, inputs=self._draw)
        with evaluation_guard(None, x):  # the verdict then gets random numbers that the attack has not seen
            return run_attack(self._seeded(), transformed, x, y)._replace(logits=None)

    def _draw(self, x: Tensor, draw: int) -> Tensor:
        # Every chunk and batch gets the same numbers at a given draw, so a draw for the whole batch repeats.
        seed_global_generators(derive_seed(self.seed, draw), x.device)
        threat = threat_model_of(self)
        if threat is None or not self._transforms:
            return x
        with deterministic_resampling(x):
            pixels = self._transformed(threat.space.to_pixels(at_least_float32(x)))
        return threat.space.from_pixels(pixels).to(x.dtype)

    def _transformed(self, pixels: Tensor) -> Tensor:
        if self.degrees:
            angle = math.radians(random.uniform(-self.degrees, self.degrees))
            pixels = Action(as_group("SO(2)"), "image")(Element((angle,), ()), pixels)
        result = pixels if self.transform is None else self.transform(pixels.clone())
        if not isinstance(result, Tensor) or result.shape[:1] != pixels.shape[:1]:
            raise ValueError("EOT's transform must return a tensor with one entry for each input.")
        return result
