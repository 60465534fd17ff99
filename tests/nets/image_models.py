"""Models to wrap, and the moves of each group that land on pixels."""

import torch
from torch import nn

from tests.support import CLASSES, Function


def _turn(turns):
    return lambda x: x.rot90(turns, (2, 3))


_MIRROR, _UPSIDE_DOWN, _TRANSPOSE = (lambda x: x.flip(3)), (lambda x: x.flip(2)), (lambda x: x.mT)
MOVES = {
    "C2": [_turn(2)],
    "C4": [_turn(1), _turn(2), _turn(3)],
    "D4": [_turn(1), _MIRROR, _UPSIDE_DOWN, _TRANSPOSE],
    "flip": [_MIRROR],
    "vflip": [_UPSIDE_DOWN],
    "flips": [_MIRROR, _UPSIDE_DOWN, _turn(2)],
    "C8": [_turn(1)],
    "C6": [_turn(2)],
}


def each_turned(x):
    """Each image by another number of quarter turns."""
    return torch.stack([image.rot90(index + 1, (1, 2)) for index, image in enumerate(x)])


def any_size_cnn(channels=2, norm=nn.BatchNorm2d):
    pool = nn.AdaptiveAvgPool2d(2)
    return nn.Sequential(nn.Conv2d(channels, 3, 2), norm(3), nn.Tanh(), pool, nn.Flatten(), nn.Linear(12, CLASSES))


def _timm(name, **settings):
    import timm

    return timm.create_model(name, num_classes=CLASSES, **settings)


def _transformer(family, **settings):
    import transformers

    config = getattr(transformers, f"{family}Config")(num_labels=CLASSES, **settings)
    return transformers.AutoModelForImageClassification.from_config(config)


_TINY = {"image_size": 16, "patch_size": 8, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
FOREIGN = {
    "timm ResNet": lambda: _timm("test_resnet"),
    "timm ViT": lambda: _timm("test_vit", img_size=16, patch_size=8, depth=1, drop_rate=0.2),
    "Hugging Face ResNet": lambda: _transformer("ResNet", embedding_size=4, hidden_sizes=[8], depths=[1]),
    "Hugging Face DINOv2": lambda: _transformer("Dinov2", **_TINY),
    "Hugging Face ViT, tuples": lambda: Function(_transformer("ViT", **_TINY), lambda net, x: net(x).to_tuple()),
}
