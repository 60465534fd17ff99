"""What the loaders of both libraries return, and how they refuse."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from lightning_robust.cli._pretrained.preprocessing import OnPixels, Preprocessing
from lightning_robust.data.internal import ModelClasses


class Pretrained(NamedTuple):
    """`description` names the library and the architecture, and `resizing` its settings for scaling and cropping.

    `doubts` join those of the report.
    """

    module: OnPixels
    preprocessing: Preprocessing
    classes: ModelClasses
    description: str
    resizing: dict[str, Any]
    doubts: Sequence[str] = ()

    def describe_preprocessing(self) -> str:
        own = self.preprocessing
        channels, height, width = own.shape
        mean, std = (
            [round(x, 4) + 0 for x in xs.flatten().tolist()] for xs in (-own.offset / own.scale, 1 / own.scale)
        )
        resizing = ", ".join(f"{key}={value}" for key, value in self.resizing.items())
        return (
            f"The model gets {height} by {width} {'grey' if channels == 1 else 'RGB'} pixels, scaled and cropped by "
            f"its library ({resizing}). They are normalised with mean {mean} and std {std}. --data.image_size changes "
            "the size."
        )


def no_classifier(name: str, reason: str) -> ValueError:
    return ValueError(
        f"{name} is no image classifier: {reason}. An audit needs a trained head, so give a model that was fine-tuned "
        "for classification."
    )


def refuse_unloaded(name: str, missing: Sequence[str]) -> None:
    if missing:
        raise ValueError(
            f"The files of {name} lack {len(missing)} of the model's weights, such as {sorted(missing)[0]}, which "
            "would stay random. Give a model that was saved whole, with a trained head."
        )
