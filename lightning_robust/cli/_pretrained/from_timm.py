"""A model of timm, with the transform and the class names of its configuration."""

from typing import Any

from lightning_robust.cli._loaded_weights import LoadedWeights
from lightning_robust.cli._pretrained.location import Location
from lightning_robust.cli._pretrained.model import Pretrained, no_classifier, refuse_unloaded
from lightning_robust.cli._pretrained.preprocessing import OnPixels, Preprocessing
from lightning_robust.core.errors import import_extra
from lightning_robust.data.internal import WORDNET_ID, ModelClasses, imagenet_classes


def load_timm(location: Location, config: dict[str, Any], size: int | None) -> Pretrained:
    timm, data = import_extra("timm", "pretrained"), import_extra("timm.data", "pretrained")
    if config.get("num_classes") == 0:
        raise no_classifier(location.name, "it has no classes")
    has_fixed_size = config.get("pretrained_cfg", config).get("fixed_input_size")
    source, loaded = "local-dir" if location.is_local else "hf-hub", LoadedWeights()
    with loaded.watching():  # timm loads some architectures without strict=True
        net = timm.create_model(f"{source}:{location.name}", pretrained=True, img_size=size if has_fixed_size else None)
    refuse_unloaded(location.name, loaded.missing_from(net))
    if not net.num_classes:
        raise no_classifier(location.name, "it has no classes")
    settings = data.resolve_model_data_config(net)
    if size is not None:
        settings["input_size"] = (settings["input_size"][0], size, size)
    preprocessing = Preprocessing(data.create_transform(**settings), settings["input_size"][0])
    classes = _classes(net.pretrained_cfg | config, max(2, net.num_classes))  # one logit is read as two classes
    description = f"{config['architecture']} of timm {timm.__version__}"
    resizing = {key: settings[key] for key in ("interpolation", "crop_mode", "crop_pct")}
    return Pretrained(OnPixels(net, preprocessing), preprocessing, classes, description, resizing)


def _classes(config: dict[str, Any], count: int) -> ModelClasses:
    """timm leaves out ImageNet's names. Other labels are often ids, with descriptions beside them."""
    labels, descriptions = config.get("label_names"), config.get("label_descriptions") or {}
    if isinstance(labels, dict):
        labels = [labels.get(str(label), label) for label in range(count)] if len(labels) > 1 else None
    ids = [str(label) for label in labels or imagenet_classes(count)]
    if len(ids) != count:
        return ModelClasses(count)
    if not descriptions and WORDNET_ID.match(ids[0]):
        descriptions = imagenet_classes(count)
    return ModelClasses(count, [str(descriptions.get(name, name)) for name in ids], ids)
