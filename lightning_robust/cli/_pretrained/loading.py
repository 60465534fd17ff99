"""Loading a pretrained model with the library that saved it."""

import os
from pickle import UnpicklingError
from unittest import mock

import torch
from safetensors import SafetensorError

from lightning_robust.cli._pretrained.from_timm import load_timm
from lightning_robust.cli._pretrained.from_transformers import load_transformers
from lightning_robust.cli._pretrained.location import Location, read_config
from lightning_robust.cli._pretrained.model import Pretrained


def load_pretrained(location: Location, size: int | None) -> Pretrained:
    """`size` replaces the side of the images that its configuration gives."""
    config = read_config(location)
    load = load_timm if "architecture" in config else load_transformers
    # Older releases of timm unpickle anything, unless torch is told not to.
    with mock.patch.dict(os.environ, TORCH_FORCE_WEIGHTS_ONLY_LOAD="1", TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD="0"):
        try:
            pretrained = load(location, config, size)
        except (RuntimeError, SafetensorError, UnpicklingError) as error:
            # Their own messages advise to load it unsafely.
            is_unsafe = "weights_only" in str(error)
            unsafe = "its weights hold more than tensors, and loading that could run code. Save them as safetensors."
            raise ValueError(f"Cannot load {location.name}: {unsafe if is_unsafe else str(error)[:600]}") from error
    shape = pretrained.preprocessing.shape
    try:
        with torch.no_grad():
            pretrained.module.eval()(torch.zeros(1, *shape))
    except (AssertionError, RuntimeError, ValueError) as error:
        fix = "Its preprocessing does not fit its weights." if size is None else "Leave --data.image_size out."
        raise ValueError(f"{location.name} fails on images of shape {shape}: {error} {fix}") from error
    return pretrained
