"""Splitting a library's preprocessing in two, so that attacks work on the pixels in between."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from lightning_robust.core.errors import import_extra
from lightning_robust.core.logits import find_logits

_ROUNDING = 0.01  # of one of the 255 levels


class Preprocessing:
    """Gives the pixels, in [0, 1], that `transform` normalises.

    The normalisation is measured on plain colours. Settings would not tell it all: some image processors also swap
    the channels, shift the range or normalise twice.

    Attributes:
        shape: That of an image.
        order: For each of the model's channels, the image's.
        scale: With `offset`, the model gets `pixels[order] * scale + offset`.
    """

    def __init__(self, transform: Callable[[Any], Tensor], channels: int) -> None:
        if channels not in (1, 3):
            raise ValueError(f"The model takes {channels} channels, and image files have 1 or 3. Audit it from Python.")
        self._transform, self._mode = transform, "RGB" if channels == 3 else "L"
        black = self._plain((0, 0, 0))
        self.shape, self.offset = tuple(black.shape), _centre(black)
        self.scale = _centre(self._plain((255, 255, 255))) - self.offset
        primaries = [(255, 0, 0), (0, 255, 0), (0, 0, 255)][:channels]
        responses = torch.stack([_centre(self._plain(colour)) - self.offset for colour in primaries])
        self.order = responses.abs().argmax(dim=0).flatten()
        colour = (51, 102, 204) if channels == 3 else (51, 51, 51)
        expected = torch.tensor(colour[:channels]).view(-1, 1, 1) / 255
        wide = self(_plain_image(colour, (320, 256)))
        if wide.shape != self.shape or not torch.allclose(_centre(wide), expected, atol=1e-3):
            raise ValueError(
                "The model's preprocessing does not give every image one size and one normalisation. Write it as a "
                "module, and audit that with --model."
            )

    def __call__(self, image: Any) -> Tensor:
        levels = (self._normalised(image) - self.offset) / self.scale * 255
        levels = torch.where((levels - levels.round()).abs() < _ROUNDING, levels.round(), levels)
        return (levels.clamp(0, 255).abs() / 255)[self.order.argsort()]  # abs, since -0.0 has other bytes

    def _normalised(self, image: Any) -> Tensor:
        return self._transform(image.convert(self._mode)).float()

    def _plain(self, colour: tuple[int, int, int]) -> Tensor:
        return self._normalised(_plain_image(colour, (256, 256)))


class OnPixels(nn.Module):
    """A net behind its normalisation, which returns only its logits."""

    order: Tensor
    scale: Tensor
    offset: Tensor

    def __init__(self, net: nn.Module, preprocessing: Preprocessing, **keywords: Any) -> None:
        super().__init__()
        self.net, self._keywords = net, keywords
        self._swaps_channels = not preprocessing.order.equal(torch.arange(len(preprocessing.order)))
        for name in ("order", "scale", "offset"):
            self.register_buffer(name, getattr(preprocessing, name).clone())

    def forward(self, x: Tensor) -> Tensor:
        x = x[:, self.order] if self._swaps_channels else x
        normalised = (x * self.scale + self.offset).to(self.scale.dtype)  # --precision may have cast the weights
        return find_logits(self.net(normalised, **self._keywords))


def _plain_image(colour: tuple[int, int, int], size: tuple[int, int]) -> Any:
    return import_extra("PIL.Image", "vision").new("RGB", size, colour)


def _centre(image: Tensor) -> Tensor:
    """The edges may be padding."""
    return image[:, image.shape[1] // 2, image.shape[2] // 2].view(-1, 1, 1)
