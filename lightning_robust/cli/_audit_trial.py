"""Trying the model on two images of a folder, to learn its channels and its number of classes."""

import re

from jsonargparse import Namespace
from torch import nn
from torch.utils.data import default_collate

from lightning_robust.cli._audit_preprocessing import OwnPreprocessing
from lightning_robust.core.discovery.batch_reader import BatchReader
from lightning_robust.core.discovery.follower import StepFollower
from lightning_robust.core.discovery.model import find_model
from lightning_robust.core.discovery.silence import is_lightning_module
from lightning_robust.core.discovery.transfer_hooks import TransferHooks
from lightning_robust.core.guard import evaluation_guard
from lightning_robust.core.logits import class_logits, find_logits
from lightning_robust.data.internal import AuditedFolder

_ABOUT_A_SHAPE = re.compile("shape|size|channel|dimension|height|width", re.IGNORECASE)


def fit_channels_and_count_outputs(
    module: nn.Module, folder: AuditedFolder, preprocessing: OwnPreprocessing, options: Namespace
) -> int | None:
    """`None` if the model fails for another reason than the images' shape, which the audit then explains."""
    outputs, misfit = _attempt(module, folder, options)
    # RGB comes first, since a net may turn it grey by itself before its first convolution.
    if misfit is not None and preprocessing.shape[0] == 3:
        preprocessing.set_channels(1)
        outputs, grey_misfit = _attempt(module, folder, options)
        convolutions = (layer.in_channels for layer in module.modules() if isinstance(layer, nn.Conv2d))
        if outputs is not None or next(convolutions, None) == 1:
            misfit = grey_misfit
        else:
            preprocessing.set_channels(3)
    if misfit is not None:
        reason = str(misfit).strip().partition("\n")[0].rstrip(".")
        raise ValueError(
            f"The model fails on images of shape {preprocessing.shape}: {reason}. Give --data.image_size the size "
            "that it was trained on, or give --data a data module for other inputs than RGB or grey squares."
        ) from misfit
    return outputs


def _attempt(module: nn.Module, folder: AuditedFolder, options: Namespace) -> tuple[int | None, BaseException | None]:
    """The number of outputs, or else the error if it is about a shape."""
    images = getattr(folder, f"{options.split}_dataloader")().dataset
    try:
        return _count_outputs(module, default_collate([images[0], images[len(images) - 1]]), options), None
    except OSError:
        raise
    except Exception as error:
        cause = error.__cause__ or error  # that of a step comes inside one of ours
        is_from_a_net = isinstance(cause, RuntimeError | AssertionError)
        return None, cause if is_from_a_net and _ABOUT_A_SHAPE.search(str(cause)) else None


def _count_outputs(module: nn.Module, batch: object, options: Namespace) -> int:
    path = options.submodule if is_lightning_module(module) else None
    model = module if is_lightning_module(module) else find_model(module, options.submodule)
    hooks = TransferHooks(model)
    with hooks.as_in_a_test():
        view = StepFollower(model, hooks.step, BatchReader(), path).follow(hooks(batch), 0)
        with evaluation_guard(module):
            logits, count = find_logits(view.model(view.inputs)), len(view.inputs)
    if logits.ndim == 2 and len(logits) != count:  # as after view(-1, 784)
        raise RuntimeError(f"{count} of them give outputs of shape {tuple(logits.shape)}")
    return class_logits(logits, count).shape[1]
