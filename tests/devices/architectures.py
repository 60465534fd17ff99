"""A small instance for each public name of `nets` and `modules`. All take `samples` enlarged to 8x8."""

from functools import partial

import pytest
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_robust import modules, nets
from tests.support import CLASSES, samples

_NARROW = {"depth": 4, "width": 2, "mean": 0.5, "std": 0.25}
_FIELDS = {"group": "C4"}


def _with_head(*layers):
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, CLASSES))


def _lifted(*layers, fields=1):
    return _with_head(nets.LiftingConv(1, fields, **_FIELDS), *layers)


def _small(build, **settings):
    return partial(build, CLASSES, 1, **settings)


def _cnn():
    return nets.standard_cnn(CLASSES, 1, **_NARROW)


NETS = {
    **{name: _small(getattr(nets, name)) for name in ("dla", "resnet18", "resnet20", "resnet34", "resnet50")},
    **{name: _small(getattr(nets, name), **_NARROW) for name in nets.__all__ if name.endswith("cnn")},
    "parallel_gcnn, scales": _small(nets.parallel_gcnn, **_NARROW, scales=(0.5, 2)),
    "group_resnet": _small(nets.group_resnet, width=8, group="D4"),
    "export": lambda: nets.export(nets.cascaded_gcnn(CLASSES, 1, **_NARROW)),
    "GroupAverage": lambda: nets.GroupAverage(_cnn(), "D8"),
    "GroupBatchNorm": lambda: _lifted(nets.GroupBatchNorm(1, **_FIELDS)),
    "GroupConv": lambda: _lifted(nets.GroupConv(1, 1, **_FIELDS)),
    "GroupPool": lambda: _lifted(nets.GroupPool(**_FIELDS), fields=4),
    "LiftingConv": _lifted,
    "MultiScale": lambda: _with_head(nets.MultiScale(nn.Conv2d(1, 4, 1))),
    "Normalize": lambda: _with_head(nets.Normalize(0.5, 0.25), nn.Conv2d(1, 4, 1)),
    "SymmetricPool": lambda: _lifted(nets.SymmetricPool(), nets.SymmetricPool("mean")),
}

_SGD = {"optimizer": "sgd", "lr": 0.01}  # Adam would follow the rounding in a bias before batch norm
PLAIN_MODULES = {
    **{name: _small(getattr(modules, name), **_NARROW, **_SGD) for name in modules.__all__ if name.endswith("CNN")},
    "CanonicalizedClassifier": lambda: modules.CanonicalizedClassifier(_cnn(), "C8", **_SGD),
    "Classifier": lambda: modules.Classifier(_cnn(), scheduler="cosine", **_SGD),
    "EnsembleClassifier": lambda: modules.EnsembleClassifier([_cnn(), _cnn()], **_SGD),
    "GroupResNet": _small(modules.GroupResNet, width=4, **_SGD),
    "ResNet": _small(modules.ResNet, depth=20, **_SGD),
}
MODULES = PLAIN_MODULES | {
    "AdvEOAPEnsemble": _small(modules.AdvEOAPEnsemble, num_members=2, architecture="cnn4", steps=1, **_SGD),
    "LOTOSEnsemble": _small(modules.LOTOSEnsemble, num_members=2, architecture="cnn4", **_SGD),
}


def images(count=4):
    x, y = samples(count)
    return nn.functional.interpolate(x, scale_factor=2, mode="bicubic").clamp(0, 1), y


def image_loader(batches):
    return DataLoader(TensorDataset(*images(4 * batches)), 4)


def each(names, quick=()):
    return pytest.mark.parametrize(
        "name", [pytest.param(n, marks=() if n in quick else pytest.mark.slow) for n in names]
    )
