"""Errors that lie behind a canonicaliser's other poses, against an exact answer and a search written by hand."""

import copy
import functools

import pytest
import torch
from lightning.pytorch import LightningModule
from torch import nn
from torch.utils.data import DataLoader

from benchmarks.exact_symmetry import survive_each_pose
from lightning_robust import Ensemble, InputSpace
from lightning_robust.attacks import PGD, AutoAttack, Square, Triage, WorstCase, clever_estimates
from lightning_robust.attacks._diagnostics.overfitting import count_survivors
from lightning_robust.callbacks import RobustnessMonitor
from lightning_robust.metrics import AdversarialAccuracy, AdversarialDistance
from lightning_robust.modules import CanonicalizedClassifier
from lightning_robust.tasks import Classification, Task
from tests.contracts.defaults.ordinary import digits, strided_cnn
from tests.support import Function, make_trainer, survivors, trace_of

EPS = 0.1


def linear(scale=1.0):
    """On 2x2 images with a linear net and scorer, each pose's errors are a polytope."""
    torch.manual_seed(3)
    module = CanonicalizedClassifier(nn.Sequential(nn.Flatten(), nn.Linear(4, 2)), "C4").eval()
    module.model.scorer = nn.Sequential(nn.Flatten(), nn.Linear(4, 1, bias=False), nn.Flatten(0))
    x = 0.2 + 0.6 * torch.rand(40, 1, 2, 2)
    with torch.no_grad():
        module.model.scorer[1].weight.mul_(scale)
        module.model.net[1].bias[0] -= (module(x) @ torch.tensor([1.0, -1.0])).median() + 1e-3
    return module, x, module(x).argmax(dim=1)


@functools.cache
def exact_distances():
    """In linf, by a linear programme for each sample and pose."""
    from scipy.optimize import linprog

    module, x, y = linear()
    poses = torch.stack([torch.eye(4).view(4, 2, 2).rot90(turns, (1, 2)).flatten(1) for turns in range(4)])
    head, scores = module.model.net[1].requires_grad_(False), poses @ module.model.scorer[1].weight.detach()[0]
    box = torch.cat([torch.cat([torch.eye(4), -torch.eye(4)]), -torch.ones(8, 1)], dim=1)

    def distance(image, label, pose):
        rows = torch.cat([scores - scores[pose], (poses[pose] @ (head.weight[label] - head.weight[1 - label]))[None]])
        limits = -(rows @ image) - (head.bias[label] - head.bias[1 - label]) * torch.eye(5)[4]
        rows, bounds = nn.functional.pad(rows, (0, 1)), [(-value, 1 - value) for value in image.tolist()]
        found = linprog(
            [0, 0, 0, 0, 1], torch.cat([rows, box]).numpy(), [*limits.tolist(), *[0] * 8], bounds=[*bounds, (0, 1)]
        )
        return found.fun if found.success else 1.0

    return torch.tensor([min(distance(*pair, pose) for pose in range(4)) for pair in zip(x.flatten(1), y, strict=True)])


@pytest.mark.slow
@pytest.mark.parametrize("scale", [1e4, 1, 1e-3])
def test_triage_and_the_metric_find_every_error_whatever_the_scale_of_the_scores(scale):
    (module, x, y), distances = linear(scale), exact_distances()
    is_clear = (distances - EPS).abs() > 0.03 * EPS
    x, y, is_robust = x[is_clear], y[is_clear], distances[is_clear] > EPS
    assert 0.1 < is_robust.float().mean() < 0.9
    before = trace_of(module, x)
    assert torch.equal(survivors(Triage(EPS), module, x, y), is_robust)
    assert AdversarialAccuracy(PGD(EPS))(module, x, y).item() == pytest.approx(is_robust.float().mean().item())
    assert trace_of(module, x) == before
    assert torch.equal(survivors(PGD(EPS), module, x, y), is_robust)
    assert survivors(PGD(EPS).for_training(0, 0), module, x, y).sum() > is_robust.sum()


@pytest.mark.slow
def test_distances_reach_behind_the_other_poses():
    (module, x, y), metric = linear(), AdversarialDistance("linf")
    metric.update(module, x[:3], y[:3])
    ratios = metric.distances() / exact_distances()[:3]
    assert 0.999 < ratios.min() <= ratios.max() < 1.1


@functools.cache
def behind_other_poses():
    """Samples with an error in the ball, on which the softmax's gradient alone fails."""
    module, x, y = linear()
    is_hidden = survivors(PGD(EPS).for_training(0, 0), module, x, y) & (exact_distances() < 0.97 * EPS)
    assert is_hidden.sum() > 1
    return module, x[is_hidden], y[is_hidden]


def three_copies(combine):
    return lambda module: Ensemble([copy.deepcopy(module) for _ in range(3)], combine)


HIDDEN_IN = {
    "a function": lambda module: lambda x: module(x),
    "a normalising wrapper": lambda module: Function(module, lambda net, x: net((x - 0.5) / 0.25 / 4 + 0.5)),
    "compiled code": lambda module: torch.compile(module, backend="eager"),
    "a mean of logits": three_copies("logits"),
    "a mean of probabilities": three_copies("probabilities"),
    "a vote": three_copies("vote"),
}


@pytest.mark.slow
@pytest.mark.parametrize("hide", HIDDEN_IN.values(), ids=HIDDEN_IN)
def test_the_same_function_has_the_same_errors_inside_another_model(hide):
    module, x, y = behind_other_poses()
    assert AdversarialAccuracy(PGD(EPS))(hide(module), x, y) == 0


@pytest.mark.slow
def test_the_choice_is_found_in_a_step_that_is_followed():
    class WithoutForward(LightningModule):
        def __init__(self, net):
            super().__init__()
            self.net = net

        def validation_step(self, batch, batch_idx):
            self.log("loss", nn.functional.cross_entropy(self.net(batch["image"]) * batch["scale"], batch["label"]))

    module, x, y = behind_other_poses()
    batches = DataLoader([{"image": x, "scale": 1 + torch.rand(len(x), 1), "label": y}], batch_size=None)
    trainer = make_trainer(RobustnessMonitor({"pgd": AdversarialAccuracy(PGD(EPS))}))
    (logged,) = trainer.validate(WithoutForward(module.model), batches, verbose=False)
    assert [value for key, value in logged.items() if key.endswith("pgd")] == [0]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:AutoAttack departs")
def test_direct_calls_search_each_pose():
    module, x, y = behind_other_poses()
    for attack in (PGD(EPS, restarts=2), PGD(EPS, early_stop=False), AutoAttack(EPS, steps=5, queries=5)):
        assert not survivors(attack, module, x, y).any()
    assert torch.equal(module(PGD(EPS, targeted=True)(module, x, 1 - y)).argmax(dim=1), 1 - y)
    result = WorstCase([PGD(EPS)]).run(module, x, y)
    assert result.attacks == ["PGD", "Pose search"]
    assert set(result.broken_by) - {"PGD"} == {"Pose search"}
    assert torch.equal(module(result.inputs).argmax(dim=1), 1 - y)
    assert (result.inputs - x).abs().max() <= EPS + 1e-6


@pytest.mark.slow
def test_a_black_box_attack_and_the_watch_for_a_collapse_stay_as_they_are():
    module, x, y = linear()
    at_most_robust = (exact_distances() > 0.97 * EPS).sum()
    assert survivors(WorstCase([Square(EPS, queries=1)]), module, x, y).sum() > at_most_robust
    assert count_survivors(module, x, y, EPS, InputSpace())[1] > at_most_robust


@pytest.mark.slow
def test_triage_finds_an_error_behind_a_pose_that_has_to_overtake_two_others():
    module, x, y = linear()
    assert not survivors(Triage(0.04), module, x[1:2], y[1:2])  # the nearest is at 0.034


def test_a_confident_choice_has_the_gradient_of_a_doubtful_one():
    def gradient(scale):
        module, x, _ = linear(scale)
        scores = module.model.logits_and_scores(x)[1].topk(2).values
        assert (scores[:, 0] - scores[:, 1]).min() > 1
        return torch.autograd.grad(module(x.requires_grad_())[:, 0].sum(), [x, module.model.scorer[1].weight])

    (confident, to_scorer), (saturated, _) = gradient(1e5), gradient(1e8)
    assert to_scorer.abs().min() > 0
    torch.testing.assert_close(saturated, confident, rtol=0.01, atol=0.01)


def test_what_cannot_see_the_other_poses_is_refused():
    class FirstLogit(Task):
        def loss(self, outputs, y):
            return outputs[:, 0]

        def is_broken(self, outputs, y):
            return outputs[:, 0] > 5

    class AlwaysInTopTwo(Classification):
        def is_broken(self, outputs, y):
            return (outputs.topk(2).indices != y.unsqueeze(1)).all(dim=1)

    module, x, y = linear()
    with pytest.raises(ValueError, match="Use AdversarialDistance"):
        clever_estimates(module, x, y, radius=0.5)
    with pytest.raises(ValueError, match="FirstLogit calls other samples broken"):
        AdversarialAccuracy(PGD(EPS, steps=1, task=FirstLogit()))(module, x, y)
    with pytest.raises(ValueError, match="AlwaysInTopTwo calls other samples broken"):
        PGD(EPS, steps=1, task=AlwaysInTopTwo())(module, x, y)


@functools.cache
def trained_on_digits():
    torch.manual_seed(0)
    module, (x, y) = CanonicalizedClassifier(strided_cnn(), "C4", lr=0.01), digits()[0]
    batches = DataLoader(list(zip(x.split(32), y.split(32), strict=True)), batch_size=None)
    make_trainer(max_epochs=3).fit(module, batches)
    x, y = (values[:32] for values in digits()[1])
    return module.eval(), x, y, survive_each_pose(module, x, y, 0.06)


@pytest.mark.slow
@pytest.mark.parametrize("scale", [1, 1000])
@pytest.mark.filterwarnings("ignore:You defined a `validation_step`")
def test_no_figure_of_a_trained_model_is_better_than_that_of_a_search_by_hand(scale):
    module, x, y, by_hand = copy.deepcopy(trained_on_digits())
    with torch.no_grad():
        module.model.scorer.head.weight.mul_(scale)
    assert 0.1 < by_hand.float().mean() < survivors(PGD(0.06), module.model.net, x, y).float().mean() - 0.05
    assert not (survivors(Triage(0.06), module, x, y) & ~by_hand).any()
    assert AdversarialAccuracy(PGD(0.06))(module, x, y) <= by_hand.float().mean()


@pytest.mark.slow
@pytest.mark.parametrize(("norm", "eps"), [("l2", 0.15), ("l1", 0.25)])
def test_other_norms_find_every_error_that_a_grid_finds(norm, eps):
    module, x, y = linear()
    grid = torch.cartesian_prod(*[torch.linspace(-0.95 * eps, 0.95 * eps, 13)] * 4)
    grid = grid[grid.norm(int(norm[1]), dim=1) <= 0.951 * eps].view(-1, 1, 2, 2)
    with torch.no_grad():
        answers = module((x.unsqueeze(1) + grid).clamp(0, 1).flatten(0, 1)).argmax(dim=1).view(len(x), -1)
    is_broken, survives = (answers != y.unsqueeze(1)).any(dim=1), survivors(Triage(eps, norm), module, x, y)
    assert survives.any()
    assert not (survives & is_broken).any()
