"""The size, the channels and the normalisation in which a model gets the images of a folder."""

import functools
from typing import Any

import torch
from jsonargparse import Namespace
from torch import Tensor, nn

from lightning_robust.cli._arguments import Section
from lightning_robust.core.discovery.transfer_hooks import own_hook
from lightning_robust.data.internal import AuditedFolder, Size, centre_crop
from lightning_robust.nets import Normalize

_TRANSFER_HOOKS = ("on_before_batch_transfer", "on_after_batch_transfer")
_LIBRARIES = ("timm.", "torchvision.models.")
_USUAL_SIZE = 224


def has_transfer_hook(module: nn.Module) -> bool:
    return any(own_hook(module, name) for name in _TRANSFER_HOOKS)


def check_bounds(bounds: Any) -> None:
    """For pixels from 0 to 1. Wider bounds would hold them too, and make eps look that much smaller."""
    sides = (torch.tensor(side) for side in bounds or ())
    if any((side.isfinite() & ((side < 0) | (side > 1))).any() for side in sides):
        raise ValueError(
            f"--bounds {list(bounds)!s:.60} would misstate the threat, since the pixels here run from 0 to 1. Leave it "
            "out, and write 4 of 255 levels as --eps 4/255. If your own net takes another range, give --mean and "
            "--std: 0.5 and 0.5 for -1 to 1, or 0 and 1/255 for 0 to 255."
        )


def choose_size(
    folder: AuditedFolder,
    module: nn.Module,
    model: Section,
    data: Section,
    saved: dict[str, Any],
    checkpoint: dict[str, Any],
) -> tuple[Size, str]:
    """The size, and where it comes from. A net that pools takes any size, and only loses accuracy at a wrong one."""
    if "image_size" in data.keys:
        return folder.image_size, "The size is that of --data.image_size."
    if "image_size" in saved:
        return folder.image_size, "The size is that of training."
    holders = getattr(module, "hparams", {}), checkpoint.get("datamodule_hyper_parameters", {})
    own = [each[key] for each in holders for key in ("image_size", "img_size") if type(each.get(key)) is int]
    has_published_weights = not checkpoint and str(model.class_path).startswith(_LIBRARIES)
    usual = _usual_size(module)
    is_settled = usual and (has_published_weights or _has_fixed_size(module))
    size: Size
    if data.is_named:
        size, origin = folder.image_size, "the default of ImageFolderDataModule"
    elif own:
        size, origin = own[0], "that of the hyperparameters"
    elif not is_settled and (shared := folder.shared_size(at_most=_USUAL_SIZE)):
        size, origin = shared, "that of the files"
    elif usual:
        size, origin = usual, "the usual one for this architecture"
    else:
        raise ValueError(
            "The model does not say which image size it was trained on, and the files differ in size or are larger "
            f"than {_USUAL_SIZE} pixels. Give the size of training, as in --data.image_size {_USUAL_SIZE}."
        )
    return size, f"The size is {origin}. If training had another, give --data.image_size."


def _usual_size(module: nn.Module) -> int | None:
    """Of a net of timm or torchvision, anywhere in the module."""
    for net in module.modules():
        if isinstance(config := getattr(net, "pretrained_cfg", None), dict) and "input_size" in config:
            # One that was built for another size keeps the configuration of its name.
            return (getattr(getattr(net, "patch_embed", None), "img_size", None) or config["input_size"])[-1]
        if type(net).__module__.startswith("torchvision.models."):
            return getattr(net, "image_size", 299 if type(net).__name__ == "Inception3" else _USUAL_SIZE)
    return None


def _has_fixed_size(module: nn.Module) -> bool:
    """As a vision transformer of those libraries has."""
    return any(
        hasattr(net, "image_size")
        if type(net).__module__.startswith("torchvision.models.")
        else isinstance(config := getattr(net, "pretrained_cfg", None), dict) and config.get("fixed_input_size")
        for net in module.modules()
    )


class OwnPreprocessing:
    """For a model that brings none. It sets that of the folder.

    Attributes:
        shape: That of an image.
    """

    def __init__(self, folder: AuditedFolder, module: nn.Module, options: Namespace, size: Size, origin: str) -> None:
        self._folder, self._size, self._origin = folder, size, origin
        self._mean, self._std, self._has_hook = options.mean, options.std, has_transfer_hook(module)
        if not self._has_hook:
            check_bounds(options.bounds)
        self.set_channels(1 if getattr(module, "hparams", {}).get("in_channels") == 1 else 3)

    def set_channels(self, channels: int) -> None:
        size = self._size
        self.shape = (channels, *((size, size) if isinstance(size, int) else size))
        # --mean and --std say how batches reach the model. Without a hook of the module's, nothing else would do it.
        normalises = self._mean is not None and not self._has_hook
        layer = Normalize(self._mean, self._std) if normalises else nn.Identity()
        preprocess = functools.partial(_preprocess, size=size, is_grey=channels == 1, layer=layer)
        self._folder.read_as(size, preprocess if channels == 1 or normalises else None)

    def describe(self) -> str:
        channels, height, width = self.shape
        crop = "from the centre square of each" if isinstance(self._size, int) else "uncropped"
        if self._has_hook:
            values = "They are from 0 to 1 until the module's batch-transfer hook gets them."
        elif self._mean is None:
            values = "They are from 0 to 1, and not normalised: --mean and --std would do that."
        else:
            values = f"They are normalised with mean {self._mean} and std {self._std}."
        colour = "grey" if channels == 1 else "RGB"
        return f"The model gets {height} by {width} {colour} pixels, {crop}. {values} {self._origin}"


def _preprocess(image: Any, size: Size, is_grey: bool, layer: nn.Module) -> Tensor:
    return layer(centre_crop(image.convert("L") if is_grey else image, size).unsqueeze(0))[0]
