"""An image classifier of transformers, with its image processor and its class names."""

import inspect
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor

from lightning_robust.cli._pretrained.location import Location
from lightning_robust.cli._pretrained.model import Pretrained, no_classifier, refuse_unloaded
from lightning_robust.cli._pretrained.preprocessing import OnPixels, Preprocessing
from lightning_robust.core.errors import import_extra
from lightning_robust.data.internal import ModelClasses


def load_transformers(location: Location, config: dict[str, Any], size: int | None) -> Pretrained:
    name = location.name
    _check_config(name, config)
    transformers = import_extra("transformers", "pretrained")
    with _quiet(transformers):
        processor = _load_processor(transformers, name)
        net, loading = transformers.AutoModelForImageClassification.from_pretrained(
            name,
            trust_remote_code=False,
            weights_only=True,
            attn_implementation="eager",  # a configuration may name a kernel to download
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # they are refused below, by name
        )
    mismatched = [entry if isinstance(entry, str) else entry[0] for entry in loading["mismatched_keys"]]
    refuse_unloaded(name, [*loading["missing_keys"], *mismatched])
    channels = getattr(net.config, "num_channels", 3)
    preprocessing, keywords, sizes = Preprocessing(_Transform(processor), channels), {}, _own_sizes(processor)
    if size is not None and preprocessing.shape[1:] != (size, size):
        sizes = _scaled(sizes, preprocessing, size)
        preprocessing = Preprocessing(_Transform(processor, **sizes), channels)
        if "interpolate_pos_encoding" in inspect.signature(net.forward).parameters:
            keywords["interpolate_pos_encoding"] = True
    count = max(2, net.config.num_labels)  # one logit is read as two classes
    names = [str(net.config.id2label.get(label, f"LABEL_{label}")) for label in range(count)]
    has_names = net.config.num_labels > 1 and names != [f"LABEL_{label}" for label in range(count)]
    description = f"{type(net).__name__} of transformers {transformers.__version__}"
    # Classifiers that were made from a backbone often keep its pooler.
    unused = sorted(key for key in loading["unexpected_keys"] if "pooler" not in key)
    doubts = [
        f"The model does not use {len(unused)} of the weights in its files, such as {key}, so its config.json may not "
        "be that of training."
        for key in unused[:1]
    ]
    module = OnPixels(net.float(), preprocessing, **keywords)
    crop = {
        key: value for key in ("do_center_crop", "crop_pct") if (value := getattr(processor, key, None)) is not None
    }
    classes = ModelClasses(count, names if has_names else None)
    return Pretrained(module, preprocessing, classes, description, sizes | crop, doubts)


def _check_config(name: str, config: dict[str, Any]) -> None:
    """Before the weights are downloaded."""
    _refuse_own_code(name, config.get("auto_map"))
    if (classes := config.get("architectures")) and not any("ImageClassification" in kind for kind in classes):
        raise no_classifier(name, f"it is a {classes[0]}")
    if config.get("quantization_config"):
        raise ValueError(f"{name} is quantised, which needs kernels from elsewhere. Audit it from Python.")
    if config.get("problem_type") in ("regression", "multi_label_classification"):
        raise ValueError(
            f"{name} was trained for {config['problem_type'].replace('_', ' ')}, and the command takes a pretrained "
            "model's highest output for its answer. Audit it from Python, with a loader of its targets."
        )


def _refuse_own_code(name: str, auto_map: Any) -> None:
    """Without that code, transformers may build a class of its own that computes something else."""
    if auto_map:
        raise ValueError(
            f"{name} needs code of its own, which the command never runs. If you trust that code, load the model "
            "yourself and pass it to audit() in Python."
        )


def _load_processor(transformers: Any, name: str) -> Any:
    try:
        settings, _ = transformers.ImageProcessingMixin.get_image_processor_dict(name)
    except OSError as error:
        raise FileNotFoundError(
            f"Found no preprocessor_config.json for {name}, which gives the size and the normalisation of its images. "
            "Save the image processor beside the model, with its save_pretrained."
        ) from error
    _refuse_own_code(name, settings.get("auto_map"))
    return transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)


def _own_sizes(processor: Any) -> dict[str, dict[str, int]]:
    sizes = {key: dict(value) for key in ("size", "crop_size") if (value := getattr(processor, key, None))}
    return {key: {side: length for side, length in lengths.items() if length} for key, lengths in sizes.items()}


def _scaled(sizes: dict[str, dict[str, int]], own: Preprocessing, size: int) -> dict[str, dict[str, int]]:
    """The processor's sizes for images of another side, with the same share cropped away."""
    _, height, width = own.shape
    return {
        key: {side: round(length * size / (width if side == "width" else height)) for side, length in lengths.items()}
        for key, lengths in sizes.items()
    }


class _Transform:
    """A class, since a loader's workers may have to unpickle it."""

    def __init__(self, processor: Any, **settings: Any) -> None:
        self._processor, self._settings = processor, settings

    def __call__(self, image: Any) -> Tensor:
        return self._processor(image, return_tensors="pt", **self._settings)["pixel_values"][0]


@contextmanager
def _quiet(transformers: Any) -> Iterator[None]:
    """Its table of missing weights advises to train the model, and ours is the message to read."""
    logging = transformers.logging
    with ExitStack() as stack:
        stack.callback(logging.set_verbosity, logging.get_verbosity())
        logging.set_verbosity_error()
        if logging.is_progress_bar_enabled() and not sys.stderr.isatty():
            stack.callback(logging.enable_progress_bar)
            logging.disable_progress_bar()
        yield
