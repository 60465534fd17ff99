"""ImageNet's classes and their WordNet ids, from the tables that timm ships."""

import re
from typing import Any

from lightning_robust.core.errors import import_extra

ID = re.compile(r"n\d{8}(?![^\W_])", re.IGNORECASE)
"""Alone, or before a name as in `n02085620-Chihuahua`."""

NUM_CLASSES = 1000


def imagenet_classes(count: int) -> dict[str, str]:
    """The name of each id, in the order of the edition of ImageNet that has this many classes, if one has."""
    if count < NUM_CLASSES:
        return {}
    tables: Any = import_extra("timm.data", "pretrained")
    edition = tables.infer_imagenet_subset({"num_classes": count})
    return tables.ImageNetInfo(edition).label_descriptions(as_dict=True) if edition else {}
