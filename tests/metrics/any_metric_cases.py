"""Metrics of torchmetrics, each with a model, targets, and the arguments that its user would give it by hand."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torchmetrics as tm
from torch import nn
from torch.nn import functional as F
from torchmetrics import classification as cl
from torchmetrics.segmentation import DiceScore, GeneralizedDiceScore, HausdorffDistance, MeanIoU

from lightning_robust.metrics import ADE, FDE
from tests.support import Function

COUNT = 14
X = torch.rand(COUNT, 2, 6, 6, generator=torch.Generator().manual_seed(0))


def seeded(build):
    with torch.random.fork_rng([]):
        torch.manual_seed(1)
        return build()


def maps(channels):
    return Function(
        seeded(lambda: nn.Conv2d(2, channels, 3, padding=1)),
        lambda net, x: 4 * (net(x - 0.5) - net.bias[:, None, None]),
    )


def vectors(*shape):
    net = seeded(lambda: nn.Linear(72, torch.Size(shape).numel()))
    return Function(net, lambda net, x: 4 * net(x.flatten(1) - 0.5).view(-1, *shape))


def ending_in(model, squash):
    return Function(model, lambda net, x: squash(net(x)))


def noisy(model):
    """Outputs near the model's, from which targets are made that it mostly gets right."""
    outputs = model(X).detach()
    return outputs + 0.3 * torch.randn(outputs.shape, generator=torch.Generator().manual_seed(2))


def with_void(y, label):
    return y.masked_fill(torch.rand(y.shape, generator=torch.Generator().manual_seed(3)) < 0.25, label)


def one_hot(masks, classes=3):
    return F.one_hot(masks, classes).movedim(-1, 1)


class Spread(tm.Metric):
    """A user's own, with a list that is not reduced, a maximum, and a dict for a result."""

    def __init__(self):
        super().__init__()
        self.add_state("errors", [], dist_reduce_fx=None)
        self.add_state("largest", torch.tensor(0.0), dist_reduce_fx="max")

    def update(self, preds, target):
        self.errors.append((preds - target).abs().flatten())
        self.largest = torch.maximum(self.largest, self.errors[-1].max())

    def compute(self):
        return {"median": torch.cat(self.errors).median(), "largest": self.largest}


class Case(NamedTuple):
    metric: Callable
    model: nn.Module
    y: torch.Tensor
    by_hand: Callable = lambda outputs, y: (outputs, y)
    sign: int = 1
    """1 if higher is better, -1 if lower is, and 0 where an attack need not make it worse."""


MASKS, CLASSES = noisy(maps(3)).argmax(dim=1), noisy(vectors(5)).argmax(dim=1)
FOREGROUND, LAYERS = (noisy(maps(1)) > 0).long(), (noisy(maps(3)) > 0).long()
LABELS, YES = (noisy(vectors(4)) > 0).long(), (noisy(vectors()) > 0).long()
NUMBERS, PATHS = noisy(vectors()), noisy(vectors(3, 2))


def sigmoid(outputs, y):
    return outputs.sigmoid().reshape(y.shape), y


def softmax(outputs, y):
    return outputs.softmax(dim=1), y


def argmax(outputs, y):
    return outputs.argmax(dim=1), y


def flattened(outputs, y):
    return outputs.flatten(), y.flatten()


def collection():
    members = {"iou": cl.MulticlassJaccardIndex(3), "dice": DiceScore(3, average="macro", input_format="mixed")}
    return tm.MetricCollection(members, prefix="all ")


CASES = {
    "Jaccard": Case(lambda: tm.JaccardIndex("multiclass", num_classes=3), maps(3), MASKS),
    "Jaccard, void": Case(lambda: cl.MulticlassJaccardIndex(3, ignore_index=255), maps(3), with_void(MASKS, 255)),
    "Jaccard, no background": Case(lambda: cl.MulticlassJaccardIndex(3, ignore_index=0), maps(3), MASKS),
    "Jaccard, for each class": Case(lambda: cl.MulticlassJaccardIndex(3, average=None), maps(3), MASKS),
    "Jaccard, bytes with a channel": Case(
        lambda: cl.MulticlassJaccardIndex(3), maps(3), MASKS[:, None].byte(), lambda z, y: (z, y[:, 0].long())
    ),
    "Jaccard, softmax": Case(lambda: cl.MulticlassJaccardIndex(3), ending_in(maps(3), nn.Softmax(1)), MASKS),
    "Jaccard, binary": Case(
        lambda: cl.BinaryJaccardIndex(0.3), ending_in(maps(1), lambda z: z - 0.85), FOREGROUND[:, 0], sigmoid
    ),
    "Jaccard, binary of two": Case(
        lambda: cl.BinaryJaccardIndex(0.3), maps(2), noisy(maps(2)).argmax(1), lambda z, y: (z.softmax(1)[:, 1], y)
    ),
    "MeanIoU": Case(lambda: MeanIoU(3, input_format="index"), maps(3), MASKS, argmax),
    "MeanIoU, one-hot": Case(
        lambda: MeanIoU(3, per_class=True), maps(3), one_hot(MASKS), lambda z, y: (one_hot(z.argmax(1)), y)
    ),
    "Dice": Case(lambda: DiceScore(3, False, "macro", input_format="index"), maps(3), MASKS, argmax),
    "Dice, generalised": Case(lambda: GeneralizedDiceScore(3, input_format="index"), maps(3), MASKS, argmax),
    "Hausdorff": Case(lambda: HausdorffDistance(3, input_format="index"), maps(3), MASKS, argmax, 0),
    "Dice, one map": Case(lambda: DiceScore(1, average="macro"), maps(1), FOREGROUND, lambda z, y: ((z > 0).long(), y)),
    "Dice, layers": Case(lambda: DiceScore(3, average="macro"), maps(3), LAYERS, lambda z, y: ((z > 0).long(), y)),
    "collection": Case(collection, maps(3), MASKS),
    "F1": Case(lambda: cl.MulticlassF1Score(5), vectors(5), CLASSES),
    "F1, void": Case(lambda: cl.MulticlassF1Score(5, ignore_index=-1), vectors(5), with_void(CLASSES, -1)),
    "F1, by name": Case(lambda: tm.ClasswiseWrapper(cl.MulticlassF1Score(5, average=None)), vectors(5), CLASSES),
    "F1, binary": Case(cl.BinaryF1Score, vectors(1), YES, sigmoid),
    "F1, sigmoid": Case(lambda: cl.BinaryF1Score(0.7), ending_in(vectors(), torch.sigmoid), YES.float()),
    "F1, small logits": Case(cl.BinaryF1Score, ending_in(vectors(), lambda z: z / 9 + 0.05), YES, sigmoid),
    "F1, labels": Case(lambda: cl.MultilabelF1Score(4), vectors(4), LABELS, sigmoid),
    "F1, unknown labels": Case(
        lambda: cl.MultilabelF1Score(4, 0.4, ignore_index=-1), vectors(4), with_void(LABELS, -1), sigmoid
    ),
    "top 2": Case(lambda: cl.MulticlassAccuracy(5, 2, "micro"), vectors(5), CLASSES),
    "one logit, two classes": Case(
        lambda: cl.MulticlassAccuracy(2), vectors(1), YES, lambda z, y: ((z[:, 0] > 0).long(), y)
    ),
    "AUROC": Case(lambda: cl.MulticlassAUROC(5), vectors(5), CLASSES, softmax),
    "AUROC, pixels": Case(
        lambda: cl.MulticlassAUROC(3, ignore_index=255),
        maps(3),
        with_void(MASKS, 255).index_fill(0, torch.tensor(2), 255),
        softmax,
    ),
    "AUROC, binary": Case(cl.BinaryAUROC, vectors(1), YES[:, None], sigmoid),
    "precision, labels": Case(lambda: cl.MultilabelAveragePrecision(4), vectors(4), LABELS, sigmoid),
    "calibration": Case(lambda: cl.MulticlassCalibrationError(5), vectors(5), CLASSES, softmax, sign=0),
    "MAE": Case(tm.MeanAbsoluteError, vectors(1), NUMBERS, flattened, -1),
    "MAE, sigmoid": Case(tm.MeanAbsoluteError, ending_in(vectors(), torch.sigmoid), NUMBERS.sigmoid(), sign=-1),
    "MSE": Case(lambda: tm.MeanSquaredError(num_outputs=4), vectors(4), noisy(vectors(4)), sign=0),
    "MSE, map": Case(tm.MeanSquaredError, maps(1), noisy(maps(1))[:, 0], flattened, -1),
    "MAE and MSE": Case(lambda: tm.MeanAbsoluteError() + tm.MeanSquaredError(), vectors(), NUMBERS, sign=-1),
    "R2": Case(tm.R2Score, vectors(), NUMBERS[:, None], flattened),
    "Pearson": Case(tm.PearsonCorrCoef, vectors(1), NUMBERS, flattened),
    "Spearman": Case(tm.SpearmanCorrCoef, vectors(), NUMBERS),
    "ADE and FDE": Case(lambda: tm.MetricCollection([ADE(), FDE()]), vectors(3, 2), PATHS, sign=-1),
    "a user's own": Case(Spread, vectors(1), NUMBERS, flattened, -1),
}


def result_by_hand(case, x=X):
    metric = case.metric()
    metric.update(*case.by_hand(case.model(x).detach(), case.y))
    return metric.compute()


def result_in_batches(metric, model, y, batches):
    for index in batches:
        metric.update(model, X[index], y[index])
    return metric.compute()
