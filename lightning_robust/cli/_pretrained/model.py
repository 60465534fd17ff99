"""What the loaders of both libraries return, and how they refuse."""

from collections.abc import Sequence
from typing import NamedTuple

from lightning_robust.cli._pretrained.preprocessing import OnPixels, Preprocessing
from lightning_robust.data.internal import ModelClasses


class Pretrained(NamedTuple):
    """`description` names the library and the architecture, and `doubts` join those of the report."""

    module: OnPixels
    preprocessing: Preprocessing
    classes: ModelClasses
    description: str
    doubts: Sequence[str] = ()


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
