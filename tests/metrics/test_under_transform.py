"""UnderTransform, against inputs and targets that are moved by hand."""

import math

import pytest
import torch
import torchmetrics as tm
from torch.nn import functional as F
from torch.testing import assert_close
from torchmetrics import classification as cl
from torchmetrics.image import PeakSignalNoiseRatio, StructuralSimilarityIndexMeasure
from torchmetrics.segmentation import MeanIoU
from torchvision.transforms.functional import InterpolationMode, rotate

from lightning_robust.metrics import ADE, EquivarianceError, TransformedAccuracy, UnderTransform
from tests.contracts.matrix import matrix
from tests.metrics.any_metric_cases import (
    CASES,
    CLASSES,
    MASKS,
    NUMBERS,
    PATHS,
    X,
    maps,
    result_by_hand,
    result_in_batches,
    vectors,
    with_void,
)
from tests.metrics.test_under_attack import Module, logged

pytestmark = pytest.mark.filterwarnings("ignore:Metric `SpearmanCorrcoef`", "ignore:No positive samples")


@matrix(name=(CASES, ["Jaccard, void", "Dice, layers", "F1, labels", "MSE, map", "R2", "collection"]))
def test_quarter_turns(name):
    case, by_hand = CASES[name], CASES[name].metric()
    for turns in (1, 2, 3):
        y = case.y.rot90(turns, (-2, -1)) if case.y.shape[-2:] == X.shape[-2:] else case.y
        by_hand.update(*case.by_hand(case.model(X.rot90(turns, (2, 3))).detach(), y))
    metric = UnderTransform(case.metric(), "C4", outputs="invariant" if name in ("MSE", "ADE and FDE") else None)
    found = result_in_batches(metric, case.model, case.y, [slice(1), slice(1, None)])
    assert_close(found["clean"], result_by_hand(case))
    assert_close(found["transformed"], by_hand.compute())


class PixelAccuracy(tm.MeanMetric):
    def update(self, preds, target):
        super().update((preds.argmax(dim=1) == target).float())


class PixelAccuracyWithVoid(tm.MeanMetric):
    ignore_index = 255

    def update(self, preds, target):
        assert target.shape == MASKS.shape
        super().update((preds.argmax(dim=1) == target)[target != 255].float())


@pytest.mark.parametrize(
    "build",
    [
        lambda: cl.MulticlassJaccardIndex(3),
        lambda: cl.MulticlassJaccardIndex(3, ignore_index=255),
        lambda: cl.MulticlassAUROC(3),
        lambda: MeanIoU(3, input_format="mixed"),
        PixelAccuracy,
        PixelAccuracyWithVoid,
    ],
    ids=["Jaccard", "Jaccard, void", "AUROC", "MeanIoU", "own", "own, void"],
)
def test_masks_turn_by_nearest_neighbour_and_the_fill_counts_nowhere(build):
    by_hand = PixelAccuracy() if build is PixelAccuracyWithVoid else build()
    for angle in (40, -40):
        # Padded, so that torchvision blends the edge with black once, as a plain bilinear sample does.
        images = rotate(F.pad(X, [3] * 4), angle, InterpolationMode.BILINEAR)[..., 3:-3, 3:-3]
        masks = rotate(MASKS, angle, fill=255)
        inside = masks[0] != 255
        assert not inside.all()
        by_hand.update(maps(3)(images).detach().softmax(dim=1)[..., inside, None], masks[..., inside, None])
    found = UnderTransform(build(), "SO(2)", degrees=40, samples=2)(maps(3), X, MASKS)
    assert_close(found["transformed"], by_hand.compute())
    assert_close(found["combined"], (found["clean"] * found["transformed"]).sqrt())


def test_a_map_of_values_is_blended_as_the_image_is():
    x = torch.rand(3, 1, 8, 12)  # not square, so the frame turns too
    metric = UnderTransform(tm.MeanAbsoluteError(), "SO(2)", samples=5)
    found = metric(lambda x: 2 * x + 1, x, 2 * x[:, 0] + 1.25)
    assert (found["clean"].item(), found["transformed"].item()) == pytest.approx((0.25, 0.25), abs=1e-4)


def test_trajectories_turn_as_vectors():
    past, drift = torch.randn(7, 3, 2), torch.tensor([0.3, 0.0])
    found = UnderTransform(ADE(), "SO(2)", degrees=50, samples=2)(lambda x: 2 * x + drift, past, 2 * past + drift)
    assert found["clean"] == 0
    assert found["transformed"].item() == pytest.approx(2 * 0.3 * math.sin(math.radians(25)), abs=1e-6)


def test_tensors_turn_by_their_representation():
    x, square = torch.randn(7, 3), lambda x: (x[:, :, None] * x[:, None]).flatten(1)
    errors = {
        outputs: UnderTransform(tm.MeanSquaredError(), "O(3)", outputs=outputs)(square, x, square(x))["transformed"]
        for outputs in ("T2", "invariant")
    }
    assert errors["T2"] < 1e-10 < 0.1 < errors["invariant"]


def test_the_labels_of_a_point_cloud_stay():
    cloud, model = torch.randn(4, 10, 3), lambda x: torch.stack([x.norm(dim=2), 3 - x.norm(dim=2)], dim=1)
    assert (
        UnderTransform(cl.MulticlassJaccardIndex(2), "SO(3)")(model, cloud, model(cloud).argmax(1))["transformed"] == 1
    )


def test_accuracy_is_transformed_accuracy():
    settings = {"degrees": 30, "samples": 4}
    found = UnderTransform(cl.MulticlassAccuracy(5, average="micro"), "O(2)", **settings)(vectors(5), X, CLASSES)
    expected = TransformedAccuracy("O(2)", **settings)(vectors(5), X, CLASSES)
    assert_close(list(found.values()), [expected[key] for key in ("clean", "mean", "combined")])


def test_two_negative_scores_do_not_combine_to_a_good_one():
    found = UnderTransform(tm.R2Score(), "C4")(vectors(), X, -NUMBERS)
    assert max(found["clean"], found["transformed"]) < 0
    assert found["combined"].isnan()


@pytest.mark.parametrize(
    ("metric", "model", "y", "outputs", "message"),
    [
        (tm.MeanAbsoluteError(), vectors(2), PATHS[:, 0], None, "Cannot tell how C4 acts on targets"),
        (tm.MeanAbsoluteError(), maps(2), X, None, "Cannot tell how C4 acts on targets"),
        (ADE(), vectors(3, 2), PATHS, None, "Cannot tell how C4 acts on targets"),
        (cl.MulticlassJaccardIndex(3), maps(3), MASKS, "V", "are classes, and no vectors"),
    ],
    ids=["two numbers", "a flow field", "paths from images", "masks as vectors"],
)
def test_an_action_that_is_in_doubt_is_refused(metric, model, y, outputs, message):
    with pytest.raises(ValueError, match=message):
        UnderTransform(metric, "C4", outputs=outputs)(model, X, y)


def test_on_a_step_that_segments():
    y, model = with_void(MASKS, 255), lambda x: maps(3)(2 * x - 0.5)
    module = Module(maps(3), lambda self, x, y: F.cross_entropy(self(2 * x - 0.5), y, ignore_index=255))
    metrics = {"iou": UnderTransform(cl.MulticlassJaccardIndex(3), "C4"), "kl": EquivarianceError("C4", "kl")}
    found = logged(module, y, **metrics)
    expected = UnderTransform(cl.MulticlassJaccardIndex(3, ignore_index=255), "C4")(model, X, y)
    assert found["test/iou/transformed"] == pytest.approx(expected["transformed"].item())
    assert found["test/kl"] == pytest.approx(EquivarianceError("C4", "kl", outputs="map")(model, X, y).item())


@pytest.mark.parametrize("y", [NUMBERS, NUMBERS.round().long()], ids=["floats", "counts"])
def test_the_equivariance_error_of_a_step_that_regresses(y):
    module = Module(vectors(1), lambda self, x, y: F.mse_loss(3 * self(1 - x).squeeze(1) + 2, y.float()))
    expected = EquivarianceError("C4", "relative")(lambda x: 3 * vectors(1)(1 - x) + 2, X, NUMBERS)
    assert logged(module, y, error=EquivarianceError("C4", "relative"))["test/error"] == pytest.approx(expected.item())


def test_the_targets_of_an_image_metric_move_with_the_image():
    y, turned = maps(2)(X).detach() + 0.1, lambda images: torch.cat([images.rot90(k, (2, 3)) for k in (1, 2, 3)])
    found = UnderTransform(PeakSignalNoiseRatio(1.0), "C4")(maps(2), X, y)["transformed"]
    assert_close(found, PeakSignalNoiseRatio(1.0)(maps(2)(turned(X)), turned(y)))
    with pytest.raises(ValueError, match="needs whole images"):
        UnderTransform(StructuralSimilarityIndexMeasure(kernel_size=3, sigma=0.3), "SO(2)")(maps(2), X, y)
