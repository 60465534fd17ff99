"""UnderAttack, against plain torchmetrics, closed forms and attacks written by hand."""

import itertools
from contextlib import closing

import lightning.pytorch as pl
import pytest
import torch
import torchmetrics as tm
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import classification as cl
from torchmetrics.segmentation import DiceScore, MeanIoU

from lightning_robust import InputSpace, RobustnessWarning
from lightning_robust.attacks import APGD, FGSM, PGD, SEA, Triage, WorstCase
from lightning_robust.callbacks import RobustnessMonitor
from lightning_robust.core import slabs
from lightning_robust.geometric import BoxSearch, Brightness, GeometricAttack
from lightning_robust.metrics import ADE, FDE, AdversarialAccuracy, CleanAccuracy, UnderAttack, UnderTransform
from lightning_robust.tasks import Regression, Segmentation, Task
from tests.contracts.matrix import matrix
from tests.contracts.rank_pair import RankPair
from tests.metrics.any_metric_cases import (
    CASES,
    CLASSES,
    COUNT,
    LABELS,
    MASKS,
    NUMBERS,
    PATHS,
    YES,
    X,
    ending_in,
    maps,
    noisy,
    result_by_hand,
    result_in_batches,
    vectors,
    with_void,
)
from tests.support import Flat, Function, make_trainer

pytestmark = pytest.mark.filterwarnings("ignore:Metric `SpearmanCorrcoef`", "ignore:No positive samples")

FREE = InputSpace(None)
WHOLE = [slice(None)]
SHORT = PGD(0.04, steps=3)


@pytest.mark.parametrize("name", CASES)
def test_without_a_budget_it_is_the_users_own_metric(name):
    case = CASES[name]
    found = result_in_batches(UnderAttack(case.metric(), PGD(0)), case.model, case.y, [slice(1), slice(1, None)])
    assert_close(found, result_by_hand(case))


@matrix(name=(CASES, ["Jaccard, void", "Pearson"]))
def test_an_attack_does_harm_and_the_same_in_any_batches(name):
    case = CASES[name]
    found = result_in_batches(UnderAttack(case.metric(), SHORT), case.model, case.y, WHOLE)
    attacked, clean = (sum(value.sum() for value in tree_leaves(each)) for each in (found, result_by_hand(case)))
    assert case.sign * (clean - attacked) > 0.02 if case.sign else clean != attacked
    batches = torch.randperm(COUNT).split([1, 4, COUNT - 5])
    assert_close(result_in_batches(UnderAttack(case.metric(), SHORT), case.model, case.y, batches), found)


def linear(outputs):
    torch.manual_seed(0)
    return nn.Linear(6, outputs).requires_grad_(False), torch.randn(60, 6)


@pytest.mark.parametrize("eps", [0.2, [0.1, 0.0, 0.5, 0.2, 0.2, 1.0]], ids=["one radius", "one for each feature"])
def test_the_worst_error_of_a_linear_regressor(eps):
    net, x = linear(1)
    y = net(x)[:, 0] + 0.1 * torch.randn(60)
    worst = (net(x)[:, 0] - y).abs() + (torch.tensor(eps) * net.weight.abs()).sum()
    metrics = tm.MetricCollection({"mae": tm.MeanAbsoluteError(), "mse": tm.MeanSquaredError()})
    expected = {"mae": worst.mean(), "mse": worst.square().mean()}
    assert_close(UnderAttack(metrics, PGD(eps, 10, space=FREE))(net, x, y), expected)


@pytest.mark.parametrize(
    "attack",
    [PGD(0.3, 10, space=FREE), pytest.param(Triage(0.3, space=FREE), marks=pytest.mark.slow)],
    ids=["PGD", "Triage"],
)
@pytest.mark.parametrize(
    "metric", [lambda: cl.BinaryF1Score(0.7), cl.BinaryAUROC, cl.BinaryAveragePrecision], ids=["F1", "AUROC", "AP"]
)
def test_a_linear_binary_model_loses_its_whole_margin(metric, attack):
    net, x = linear(1)
    y = (net(x)[:, 0] + 0.2 * torch.randn(60) > 0.6).long()
    worst = net(x)[:, 0] - (2 * y - 1) * 0.3 * net.weight.abs().sum()
    assert_close(UnderAttack(metric(), attack)(net, x, y), metric()(worst.sigmoid(), y))


@pytest.mark.parametrize("threshold", [0.3, 0.8])
@pytest.mark.parametrize("form", ["labels", "one map", "two maps"])
def test_a_threshold_is_attacked_where_it_is(form, threshold):
    """Each output reads one input, so all of them can be moved by eps at once."""
    x = torch.randn(20, 1, 3, 3)
    y = ((x + 0.2 * torch.randn_like(x)).sigmoid() > threshold).long()[:, 0]
    expected = cl.BinaryAccuracy(threshold)((x[:, 0] - 0.5 * (2 * y - 1)).sigmoid(), y)
    model, y, metric = {
        "labels": (lambda x: x.flatten(1), y.flatten(1), cl.MultilabelAccuracy(9, threshold, "micro")),
        "one map": (lambda x: 1 * x, y, cl.BinaryAccuracy(threshold)),
        "two maps": (lambda x: torch.cat([-x, x], dim=1) / 2, y, cl.BinaryAccuracy(threshold)),
    }[form]
    # A pixel is left alone once it is wrong, so one step across the ball settles each.
    assert_close(UnderAttack(metric, PGD(0.5, 2, 1.0, space=FREE))(model, x, y), expected)


def corners(x, eps):
    return x[:, None] + eps * torch.tensor(list(itertools.product((-1.0, 1.0), repeat=6)))


@pytest.mark.parametrize(
    "attack",
    [PGD(0.5, space=FREE), pytest.param(Triage(0.5, space=FREE), marks=pytest.mark.slow)],
    ids=["PGD", "Triage"],
)
def test_top_k_is_attacked_as_such(attack):
    net, x = linear(8)
    net = ending_in(net, lambda z: 30 * z)  # confident, so that the cross-entropy sees one rival
    y, metric = net(x).argmax(dim=1), cl.MulticlassAccuracy(8, 3, "micro")
    at_all_corners = (net(corners(x, 0.5)).topk(3).indices == y[:, None, None]).any(dim=2).all(dim=1).float().mean()
    found = UnderAttack(metric, attack)(net, x, y)
    assert found < metric(net(attack.without_early_stop()(net, x, y)), y) - 0.1
    assert found.item() == pytest.approx(at_all_corners.item(), abs=0.07)


@matrix(metric=([ADE, FDE, tm.MeanAbsoluteError], [FDE]))
def test_the_loss_fits_the_error(metric):
    net, x = linear(8)
    model, y = ending_in(net, lambda z: z.unflatten(-1, (4, 2))), net(x).view(-1, 4, 2) + torch.randn(60, 4, 2)
    errors = model(corners(x, 0.2)) - y[:, None]
    each = {ADE: errors.norm(dim=3).mean(2), FDE: errors[:, :, -1].norm(dim=2)}.get(metric, errors.abs().mean((2, 3)))
    found, by_squares = (
        UnderAttack(metric(), PGD(0.2, 10, restarts=3, space=FREE, task=task))(model, x, y)
        for task in (None, Regression())
    )
    assert by_squares + 1e-3 < found <= each.amax(dim=1).mean() + 1e-6
    assert found.item() == pytest.approx(each.amax(dim=1).mean().item(), rel=2e-3)


@pytest.mark.parametrize(("scale", "slack"), [(1, 0.002), pytest.param(300, -0.01, marks=pytest.mark.slow)])
def test_a_ranking_of_labels_loses_as_much_as_to_a_cross_entropy_by_hand(scale, slack):
    net, x = linear(12)
    y, metric, inputs = (net(x) > 0).long(), cl.MultilabelAUROC(12), x.clone()
    for _ in range(20):
        loss = F.binary_cross_entropy_with_logits(scale * net(inputs.requires_grad_()), y.float())
        inputs = x + (inputs.detach() + 0.1 * torch.autograd.grad(loss, inputs)[0].sign() - x).clamp(-0.4, 0.4)
    by_hand = metric((scale * net(inputs)).sigmoid(), y)
    assert (
        UnderAttack(metric, PGD(0.4, random_start=False, space=FREE))(lambda x: scale * net(x), x, y)
        < by_hand + slack
        < 0.97
    )


def test_plain_accuracy_is_adversarial_accuracy():
    expected = AdversarialAccuracy(SHORT)(vectors(5), X, CLASSES)
    assert 0 < UnderAttack(cl.MulticlassAccuracy(5, average="micro"), SHORT)(vectors(5), X, CLASSES) == expected


@matrix(name=(["Jaccard", "F1", "AUROC", "F1, labels", "MAE"], ["AUROC", "MAE"]))
def test_an_attack_that_helps_changes_nothing(name):
    case = CASES[name]

    def helps(model, x, y):
        loss_of = {"MAE": F.l1_loss, "F1, labels": F.binary_cross_entropy_with_logits}.get(name)
        outputs = model(x.requires_grad_())
        loss = F.cross_entropy(outputs, y) if loss_of is None else loss_of(outputs.view(y.shape), y.float())
        return x - 1e-3 * torch.autograd.grad(loss, x)[0].sign()

    helped = UnderAttack(case.metric(), helps)(case.model, X, case.y)
    assert case.sign * (helped - result_by_hand(case)) <= 1e-6
    assert helped.item() == pytest.approx(result_by_hand(case).item(), abs=0.02)


@matrix(name=(["MAE", "AUROC, binary", "F1, labels", "Jaccard", "ADE and FDE"], ["AUROC, binary"]))
def test_a_dead_gradient_is_followed_up(name):
    """With few inputs, so that the black-box search is about as strong as the gradient."""
    case, x = CASES[name], X[:, :1, :2, :2]

    def result(first):
        model = lambda x: case.model(torch.cat([first(x), x.new_zeros(x.shape)], 1).repeat(1, 1, 3, 3))  # noqa: E731
        outputs = model(x).detach()
        y = (
            outputs.argmax(1)
            if name == "Jaccard"
            else outputs + 0.1
            if case.y.is_floating_point()
            else outputs > outputs.median(0).values
        )
        return [sum(tree_leaves(UnderAttack(case.metric(), PGD(eps, 5))(model, x, y))) for eps in (0, 0.2)]

    (clean, attacked), (_, masked) = result(lambda x: x), result(Flat.apply)
    assert (masked - clean) / (attacked - clean) > 0.9


class Reversed(Flat):
    backward = staticmethod(lambda ctx, gradient: -gradient)


@matrix(task=(["pixels", "labels", "values"], ["pixels"]))
def test_a_gradient_that_points_the_wrong_way_is_followed_up_also_where_the_start_gained(task):
    """Each output reads one input, so the worst case moves all of them by eps. It is one of four corners."""
    x = torch.randn(40, 1, 1, 2, generator=torch.Generator().manual_seed(0))
    y, metric = (x > 0).long(), cl.BinaryAccuracy()
    if task == "labels":
        x, y = x.flatten(1), y.flatten(1)
    worst = (x.abs() > 0.5).float().mean()
    if task == "values":
        y, metric, worst = x + 2, tm.MeanAbsoluteError(), torch.tensor(2.5)
    assert_close(UnderAttack(metric, PGD(0.5, 2, space=FREE))(Reversed.apply, x, y), worst)


@pytest.mark.parametrize("attack", [FGSM(0.02), PGD(1e-5, 2)], ids=["pixels turn right", "nothing changes"])
def test_a_sound_gradient_that_gains_nothing_needs_no_black_box_search(attack):
    x, passes = torch.rand(8, 2, 32, 32, generator=torch.Generator().manual_seed(0)), []
    model = Function(maps(3), lambda net, x: passes.append(len(x)) or net(x))
    best, second, _ = model(x).argsort(dim=1, descending=True).unbind(dim=1)
    y = best.where(model(x).topk(2, dim=1).values.diff(dim=1)[:, 0] < -0.6, second)  # far from wrong, or wrong already
    UnderAttack(cl.MulticlassJaccardIndex(3), attack)(model, x, y)
    assert len(passes) < 100  # Square would take 250 or more


def test_an_attack_that_turns_more_pixels_right_than_wrong_is_followed_by_pgd():
    x, metric = (
        torch.rand(8, 2, 32, 32, generator=torch.Generator().manual_seed(0)),
        cl.MulticlassStatScores(3, 1, "micro"),
    )
    best, y, _ = maps(3)(x).argsort(dim=1, descending=True).unbind(dim=1)
    y[:, ::6, ::6] = best[:, ::6, ::6]  # most pixels are wrong, and many of those only just
    clean, by_fgsm = (metric(maps(3)(each), y)[0] for each in (x, FGSM(0.02, task=Segmentation())(maps(3), x, y)))
    assert UnderAttack(metric, FGSM(0.02))(maps(3), x, y)[0] < clean < by_fgsm


@matrix(name=(["Jaccard, void", "Dice", "AUROC, pixels", "Pearson", "collection"], ["collection"]))
def test_a_large_batch_never_has_all_its_outputs_at_once(name, monkeypatch):
    case, passes = CASES[name], []
    model = Function(case.model, lambda net, x: passes.append(len(x)) or net(x))
    whole = UnderAttack(case.metric(), SHORT)(case.model, X, case.y)
    for limit in ("_WHOLE_BYTES", "_SLAB_BYTES"):
        monkeypatch.setattr(slabs, limit, X[:4].nbytes)
    assert_close(UnderAttack(case.metric(), SHORT)(model, X, case.y), whole)
    assert max(passes) == 4


@pytest.mark.parametrize("name", ["Jaccard", "Dice", "top 2", "F1, sigmoid", "F1, labels", "AUROC, binary", "MAE"])
def test_outputs_that_are_nan_count_as_wrong(name):
    case = CASES[name]
    with pytest.warns(RobustnessWarning, match="NaN"):
        found = UnderAttack(case.metric(), PGD(0))(ending_in(case.model, lambda z: z * torch.nan), X, case.y)
    assert found.isnan() if name == "MAE" else found == 0


def test_a_sample_that_a_search_cannot_decide_counts_as_wrong():
    attack, metric = GeometricAttack(Brightness(0.01), BoxSearch(1)), cl.MulticlassAccuracy(5, average="micro")
    assert UnderAttack(metric, attack)(vectors(5), X, CLASSES) == 0


@pytest.mark.parametrize(
    "metric",
    [lambda: MeanIoU(3, input_format="index"), lambda: DiceScore(3, average="macro", input_format="index")],
    ids=["IoU", "Dice"],
)
def test_ignored_pixels_count_in_no_metric(metric):
    y, expected = with_void(MASKS, 255), metric()
    for found, true in zip(maps(3)(X).argmax(dim=1), y, strict=True):
        expected.update(found[true != 255].view(1, 1, -1), true[true != 255].view(1, 1, -1))
    assert_close(UnderAttack(metric(), PGD(0, task=Segmentation(255)))(maps(3), X, y), expected.compute())
    with pytest.raises(ValueError, match=r"ignore_index=255.*to the metric"):
        UnderAttack(metric(), PGD(0))(maps(3), X, y)


@pytest.mark.slow
def test_other_attacks_get_the_task_and_the_ignored_label():
    y, build = with_void(MASKS, 255), lambda attack: UnderAttack(cl.MulticlassJaccardIndex(3, ignore_index=255), attack)

    def by_hand(model, x, y):
        loss = F.cross_entropy(model(x.requires_grad_()), y, ignore_index=255)
        return (x + 0.04 * torch.autograd.grad(loss, x)[0].sign()).clamp(0, 1)

    clean = build(PGD(0))(maps(3), X, y)
    for attack in (SEA(0.04, 10), WorstCase([SHORT, APGD(0.04, 5)]), by_hand, lambda *batch: SHORT(*batch)):
        assert build(attack)(maps(3), X, y) < clean - 0.1


def test_the_attacks_own_task_comes_first():
    class Raise(Task):
        def loss(self, outputs, y):
            return outputs[:, 0]

    net, x = linear(1)
    found = UnderAttack(tm.MeanAbsoluteError(), PGD(0.2, 10, space=FREE, task=Raise()))(net, x, net(x) + 0.1)
    assert_close(found, (0.2 * net.weight.abs().sum() - 0.1).abs())


@matrix(name=(["AUROC, binary", "Pearson", "collection", "a user's own"], ["AUROC, binary"]))
def test_calls_resets_clones_and_files(name):
    case = CASES[name]
    own = case.metric()
    own(*case.by_hand(case.model(X).flip(0), case.y))  # as in training, with a graph
    before = own.compute()
    metric, first, rest = UnderAttack(own, PGD(0)), slice(5), slice(5, None)
    with torch.inference_mode():
        metric.update(case.model, X, case.y.flip(0))
        metric.reset()
    metric(case.model, X[first], case.y[first])
    twin = metric.clone()
    assert_close(metric(case.model, X[rest], case.y[rest]), result_by_hand(case._replace(y=case.y[rest]), X[rest]))
    assert_close(metric.compute(), result_by_hand(case))
    assert_close(twin.compute(), result_by_hand(case._replace(y=case.y[first]), X[first]))
    assert not metric.state_dict()
    metric.persistent(True)
    twin.load_state_dict(metric.state_dict())
    twin.update(case.model, X[:0], case.y[:0])
    assert_close(twin.compute(), result_by_hand(case))
    assert not set(own.modules()) & set(metric.modules())
    assert_close(own.compute(), before)
    assert {part.device.type for part in metric.to("meta").modules() if isinstance(part, tm.Metric)} == {"meta"}


def test_members_of_a_collection_that_tie_at_first_stay_apart():
    members = {name: cl.BinaryAccuracy(threshold) for name, threshold in (("low", 0.3), ("high", 0.7))}
    metric = UnderAttack(tm.MetricCollection(members), PGD(0, space=FREE))
    for logit in (5.0, 0.0):
        metric.update(lambda x: 1 * x, torch.tensor([[logit]]), torch.tensor([1]))
    assert metric.compute() == {"low": 1, "high": 0.5}


class Module(pl.LightningModule):
    def __init__(self, net, step, metric=None):
        super().__init__()
        self.net, self.step, self.metric = net, step, metric

    def forward(self, x):
        return self.net(x)

    def test_step(self, batch, batch_idx):
        self.step(self, *batch)

    def on_test_epoch_end(self):
        if self.metric is not None:
            self.log("own", self.metric)


def logged(module, y, **metrics):
    data = DataLoader(TensorDataset(X, y), 8)
    return make_trainer(RobustnessMonitor(metrics)).test(module, data, verbose=False)[0]


class RightAboveHalf(tm.MeanMetric):
    def update(self, preds, target):
        super().update(((preds > 0.5) == target).float())


class OwnProbability(tm.MeanMetric):
    def update(self, preds, target):
        super().update(preds.gather(1, target[:, None]))


def with_loss(loss, then):
    def step(module, x, y):
        outputs = module(x)
        loss(outputs, y.float())
        then(module.metric, outputs, y)

    return step


STEPS = {
    "the metric's threshold": (
        vectors(), YES, lambda: cl.BinaryAccuracy(0.7),
        with_loss(F.binary_cross_entropy_with_logits, lambda metric, z, y: metric(z.sigmoid(), y)),
    ),
    "the step's threshold": (
        vectors(), YES, cl.BinaryAccuracy,
        with_loss(F.binary_cross_entropy_with_logits, lambda metric, z, y: metric((z.sigmoid() > 0.7).long(), y)),
    ),
    "a threshold for labels": (
        vectors(4), LABELS, lambda: cl.MultilabelF1Score(4, 0.7), lambda self, x, y: self.metric(self(x).sigmoid(), y)
    ),
    "a threshold on a map": (
        maps(1), (noisy(maps(1)) > 0).long(), lambda: DiceScore(1, average="macro"),
        lambda self, x, y: self.metric((self(x).sigmoid() > 0.7).long(), y),
    ),
    "a sigmoid in the model": (
        ending_in(vectors(), torch.sigmoid), YES, RightAboveHalf,
        with_loss(F.binary_cross_entropy, lambda metric, p, y: metric(p, y)),
    ),
    "a softmax in the model": (
        ending_in(vectors(5), nn.Softmax(1)), CLASSES, OwnProbability, lambda self, x, y: self.metric(self(x), y)
    ),
    "normalised and void": (
        maps(3), with_void(MASKS, 255), lambda: cl.MulticlassJaccardIndex(3, ignore_index=255),
        lambda self, x, y: self.metric(self(x.flip(1) * 2 - 0.5).argmax(dim=1), y),
    ),
    "squeezed": (vectors(1), NUMBERS, tm.R2Score, lambda self, x, y: self.metric(self(1 - x).squeeze(1), y)),
    "paths": (vectors(3, 2), PATHS, FDE, lambda self, x, y: self.metric(self(x).cumsum(dim=1), y)),
}  # fmt: skip


@matrix(name=(STEPS, ["the metric's threshold", "the step's threshold"]))
def test_in_a_monitor_it_is_the_steps_own_metric(name):
    net, y, build, step = STEPS[name]
    found = logged(Module(net, step, build()), y, same=UnderAttack(build(), PGD(0)), less=UnderAttack(build(), SHORT))
    assert found["test/same"] == pytest.approx(found["own"])
    assert (found["own"] - found["test/less"]) * (-1 if name == "paths" else 1) > 0.02


def test_one_metrics_threshold_is_not_anothers():
    net, y, build, step = STEPS["the metric's threshold"]
    others = {"half": cl.BinaryAccuracy, "low": lambda: cl.BinaryAccuracy(0.2), "ece": cl.BinaryCalibrationError}
    worst = (net(X) - (2 * y - 1) * 0.01 * 4 * net.inner.weight.abs().sum()).sigmoid().detach()
    attack = PGD(0.01, 2, 0.02, space=FREE)
    found = logged(
        Module(net, step, build()), y, **{name: UnderAttack(each(), attack) for name, each in others.items()}
    )
    for name, each in others.items():
        assert found[f"test/{name}"] == pytest.approx(each()(worst, y).item(), abs=1e-5)


def test_the_monitor_logs_dicts_and_vectors_without_the_pixels_that_the_loss_ignores():
    y, members = (
        with_void(MASKS, 255),
        {"iou": cl.MulticlassJaccardIndex(3, None), "all": cl.MulticlassConfusionMatrix(3)},
    )
    module = Module(maps(3), lambda self, x, y: F.cross_entropy(self(x), y, ignore_index=255))
    found = logged(module, y, m=UnderAttack(tm.MetricCollection(members), PGD(0)))
    each = cl.MulticlassJaccardIndex(3, None, ignore_index=255)(maps(3)(X), y)
    assert [found.pop(f"test/m/iou/{index}") for index in range(3)] == each.tolist()
    assert sum(found[f"test/m/all/{row}/{column}"] for row in range(3) for column in range(3)) == (y != 255).sum()


def test_a_module_may_hold_one_while_a_monitor_watches_its_step():
    def build():
        return UnderAttack(cl.MulticlassJaccardIndex(3), FGSM(0.04))

    def step(module, x, y):
        F.cross_entropy(module(x), y)
        module.metric(module, x, y)

    found, expected = logged(Module(maps(3), step, build()), MASKS, same=build()), build()(maps(3), X, MASKS)
    assert found["own"] == found["test/same"] == pytest.approx(expected.item())


def test_sea_counts_a_class_that_only_the_loss_ignores():
    module = Module(maps(3), lambda self, x, y: F.cross_entropy(self(x), y, ignore_index=0))
    found = logged(module, MASKS, iou=UnderAttack(cl.MulticlassJaccardIndex(3), SEA(0)))
    assert found["test/iou"] == pytest.approx(cl.MulticlassJaccardIndex(3)(maps(3)(X), MASKS).item())


@pytest.mark.slow
def test_from_yaml():
    parser = pytest.importorskip("jsonargparse").ArgumentParser(exit_on_error=False)
    parser.add_class_arguments(RobustnessMonitor, "monitor")
    config = """
    monitor:
      metrics:
        attacked:
          class_path: lightning_robust.metrics.UnderAttack
          init_args:
            metric: {class_path: torchmetrics.classification.MulticlassJaccardIndex, init_args: {num_classes: 3}}
            attack: {class_path: lightning_robust.attacks.PGD, init_args: {eps: 0.04, steps: 3}}
        rotated:
          class_path: lightning_robust.metrics.UnderTransform
          init_args:
            metric: {class_path: torchmetrics.segmentation.MeanIoU, init_args: {num_classes: 3}}
            group: C4
            outputs: map
    """
    metrics = parser.instantiate_classes(parser.parse_string(config)).monitor.metrics
    expected = {
        "attacked": UnderAttack(cl.MulticlassJaccardIndex(3), SHORT),
        "rotated": UnderTransform(MeanIoU(3), "C4"),
    }
    for name, metric in expected.items():
        assert metrics[name](maps(3), X, MASKS) == metric(maps(3), X, MASKS)


def on_this_rank(first_gets):
    """Each case under attack, and some under a transform."""
    rank, results = torch.distributed.get_rank() if first_gets is not None else 0, {}
    batches = torch.arange(COUNT).tensor_split([COUNT if first_gets is None else first_gets])[rank].split(4)
    for name, case in CASES.items():
        batches = [index for index in batches if len(index)]
        results[name] = result_in_batches(UnderAttack(case.metric(), SHORT), case.model, case.y, batches)
        if name in ("Dice", "AUROC", "Pearson", "a user's own"):
            metric = UnderTransform(case.metric(), "SO(2)", degrees=30, samples=2)
            results[f"{name}, moved"] = result_in_batches(metric, case.model, case.y, batches)
    return results


@pytest.mark.slow
def test_two_ranks_give_the_result_of_one_even_if_either_has_no_samples(tmp_path):
    expected = on_this_rank(None)
    with closing(RankPair(tmp_path)) as ranks:
        for first_gets in (0, 5, COUNT):
            for found in ranks(on_this_rank, first_gets):
                assert_close(found, expected, equal_nan=True)  # a negative correlation has no geometric mean


def own_metric_on_labels():
    metric, y = UnderAttack(RightAboveHalf(), PGD(0)), torch.tensor([[1, 0, 0, 0], [1, 1, 0, 0]])
    for row in (0, 1):
        metric.update(vectors(4), X[row, None], y[row, None])


@pytest.mark.parametrize(
    ("run", "message"),
    [
        (lambda: UnderAttack(tm.MeanAbsoluteError, SHORT), "instance of a metric"),
        (lambda: UnderAttack(SHORT, tm.MeanAbsoluteError()), "first argument"),
        (lambda: UnderAttack(CleanAccuracy(), SHORT), r"takes \(preds, target\)"),
        (lambda: UnderAttack(ADE(), PGD(0.1, targeted=True)), "targeted"),
        (lambda: RobustnessMonitor({"ade": ADE()}), "Wrap a metric"),
        (lambda: UnderAttack(tm.MeanAbsoluteError(), Triage(0.1))(vectors(), X, NUMBERS), "Triage needs classes"),
        (lambda: UnderAttack(tm.MeanAbsoluteError(), SHORT)(vectors(4), X, NUMBERS), "a target for each output"),
        (lambda: UnderAttack(cl.BinaryF1Score(), SHORT)(vectors(5), X, YES), "has 5 classes"),
        (lambda: UnderAttack(RightAboveHalf(), SHORT)(vectors(5), X, PATHS), "Give the attack task="),
        (own_metric_on_labels, "first batch looked like classification"),
        (
            lambda: UnderAttack(cl.MulticlassAccuracy(5, 2), GeometricAttack(Brightness(0.1)))(vectors(5), X, CLASSES),
            "looks for a wrong top class",
        ),
    ],
)
def test_clear_errors(run, message):
    with pytest.raises((TypeError, ValueError), match=message):
        run()
