"""Regression, several labels and masks, on models whose worst case is known."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

from lightning_robust import Ensemble, InputSpace
from lightning_robust.attacks import (
    APGD,
    BPDA,
    EOT,
    FAB,
    FGSM,
    PGD,
    SEA,
    AutoAttack,
    MinimumNorm,
    Square,
    TorchAttack,
    Transfer,
    Triage,
    WorstCase,
)
from lightning_robust.metrics import AdversarialAccuracy
from lightning_robust.tasks import MultiLabel, Regression, Segmentation
from tests.support import Flat, Function

UNBOUNDED = InputSpace(bounds=None)
DUALS = {"linf": 1, "l2": 2, "l1": torch.inf}
SEEDS = st.integers(0, 2**16)


@pytest.mark.parametrize("loss", ["squared", "absolute"])
@pytest.mark.parametrize(
    ("attack", "norm"), [(FGSM, "linf"), (FGSM, "l2"), (FGSM, "l1"), (PGD, "linf"), (PGD, "l2"), (APGD, "linf")]
)
def test_the_worst_error_of_a_linear_regressor(attack, norm, loss):
    """Many residuals are smaller than a random start's effect, and some are 0, where the error has no gradient."""
    model, x = nn.Linear(6, 1).requires_grad_(False), torch.randn(40, 6)
    residuals = 0.02 * torch.randn(40) * (torch.arange(40) > 3)
    y = model(x)[:, 0] + residuals
    attacked = attack(0.2, norm=norm, space=UNBOUNDED, task=Regression(loss))(model, x, y)
    worst = residuals.abs() + 0.2 * model.weight.norm(DUALS[norm])
    torch.testing.assert_close((model(attacked)[:, 0] - y).abs(), worst, rtol=5e-3, atol=0)


def test_one_output_is_tried_in_the_direction_that_first_lowers_the_error():
    x, y = torch.zeros(1, 1), torch.tensor([0.1])
    attack = PGD(1.0, random_start=False, space=UNBOUNDED, task=Regression())
    assert attack(lambda x: torch.where(x > 0, 5 * x, x), x, y).item() == 1


@pytest.mark.parametrize(
    "wrap",
    [
        lambda attack, model, task: EOT(attack, 1, transform=torch.clone, task=task),
        lambda attack, model, task: BPDA(attack, "0", task=task),
        lambda attack, model, task: Transfer(attack, model, task=task),
        lambda attack, model, task: WorstCase([FGSM(0.01, space=UNBOUNDED), attack], task=task),
        lambda attack, model, task: WorstCase([attack, FGSM(0.01, space=UNBOUNDED, task=task)]),
        lambda attack, model, task: WorstCase([lambda *arguments: attack(*arguments)], task=task),
        lambda attack, model, task: TorchAttack(
            lambda *arguments: attack._replace(task=task)(*arguments), eps=0.1, space=UNBOUNDED, task=task
        ),
    ],
    ids=["EOT", "BPDA", "Transfer", "WorstCase", "from a sibling", "a function", "TorchAttack"],
)
def test_wrappers_take_a_task(wrap):
    model, x = nn.Sequential(nn.Identity(), nn.Linear(6, 1)).requires_grad_(False), torch.randn(20, 6)
    y = model(x)[:, 0] + 0.01
    attacked = wrap(PGD(0.1, space=UNBOUNDED), model, Regression())(model, x, y)
    torch.testing.assert_close((model(attacked)[:, 0] - y).abs(), (0.01 + 0.1 * model[1].weight.abs().sum()).expand(20))


@pytest.mark.parametrize(
    ("task", "layer", "shape", "targets"),
    [
        (Regression(), lambda: nn.Linear(6, 1), (6,), lambda outputs: outputs[:, 0] + 0.01),
        (MultiLabel(), lambda: nn.Linear(6, 3), (6,), lambda outputs: (outputs > 0).float()),
        (Segmentation(), lambda: nn.Conv2d(2, 3, 1), (2, 4, 4), lambda outputs: outputs.argmax(dim=1)),
    ],
    ids=["regression", "labels", "masks"],
)
def test_transfer_finds_the_members_of_any_task(task, layer, shape, targets):
    members, x = [layer().requires_grad_(False) for _ in range(2)], torch.randn(20, *shape)
    y, attack = targets(members[0](x)), FGSM(0.3, space=UNBOUNDED, task=task)
    attacked = Transfer(attack, Ensemble(members, combine="logits"), per_member=True)(members[0], x, y)
    is_made_on = [(attacked == Transfer(attack, each)(members[0], x, y)).flatten(1).all(dim=1) for each in members]
    assert (is_made_on[0] | is_made_on[1]).all()
    assert is_made_on[0].sum() > 15


def linear_labels(labels, eps, norm):
    """Rows of very different lengths, so that the least margin is often not the nearest boundary."""
    model, x = nn.Linear(12, labels).requires_grad_(False), torch.randn(100, 12)
    model.weight *= torch.logspace(-1, 1, labels)[:, None]
    model.bias.copy_(0.6 * labels**0.5 * model.weight.norm(dim=1) * torch.randn(labels).sign())
    y = (model(x) > 0).long()
    y[:5, 0] = 1 - y[:5, 0]
    margins = (2 * y - 1) * model(x)
    return model, x, y, (margins > eps * model.weight.norm(DUALS[norm], dim=1)).all(dim=1).float().mean().item()


@pytest.mark.parametrize("labels", [3, 30])
@pytest.mark.parametrize(("attack", "norm"), [(FGSM, "linf"), (PGD, "linf"), (PGD, "l2")])
def test_the_exact_robust_accuracy_of_a_linear_multi_label_model(attack, norm, labels):
    eps = (0.1 if labels == 3 else 0.4) * (1 if norm == "linf" else 3)
    model, x, y, exact = linear_labels(labels, eps, norm)
    assert 0.05 < exact < 0.8
    metric = AdversarialAccuracy(attack(eps, norm=norm, space=UNBOUNDED, task=MultiLabel()))
    assert metric(model, x, y) == pytest.approx(exact)


@pytest.mark.parametrize(
    "read",
    [
        lambda z: z.sigmoid(),
        lambda z: (300 * z).sigmoid(),
        lambda z: 1000 * z,
        pytest.param(Flat.apply, marks=pytest.mark.slow),
    ],
    ids=["probabilities", "saturated", "scaled", "no gradient"],
)
def test_no_form_of_the_outputs_flatters_a_multi_label_model(read):
    model, x, y, exact = linear_labels(3, 0.1, "linf")
    metric = AdversarialAccuracy(PGD(0.1, space=UNBOUNDED, task=MultiLabel()))
    assert metric(Function(model, lambda net, x: read(net(x))), x, y) == pytest.approx(exact)


@pytest.mark.parametrize("use", [lambda attack: attack.without_early_stop(), lambda attack: attack.for_training(0, 0)])
def test_without_early_stopping_every_label_within_reach_is_flipped(use):
    x, y = torch.randn(30, 8), torch.randint(2, (30, 8))
    attacked = use(PGD(0.5, space=UNBOUNDED, task=MultiLabel()))(lambda x: 3 * x, x, y)
    assert torch.equal((attacked > 0) != y, (2 * y - 1) * x < 0.5)


@given(SEEDS, st.sampled_from([(5,), (3, 4), (2, 3, 2)]), st.sampled_from([-100, 255, 0]))
def test_the_loss_of_segmentation_is_the_mean_cross_entropy_of_the_right_pixels(seed, size, ignored):
    torch.manual_seed(seed)
    logits, y = 2 * torch.randn(3, 4, *size), torch.randint(4, (3, *size))
    y[torch.rand(y.shape) < 0.3] = ignored
    right = F.cross_entropy(logits, y, ignore_index=ignored, reduction="none") * (logits.argmax(dim=1) == y)
    expected = right.flatten(1).sum(dim=1) / (y != ignored).flatten(1).sum(dim=1).clamp(min=1)
    torch.testing.assert_close(Segmentation(ignored).loss(logits, y), expected)


def pixels(classes=2):
    """Each pixel's logits are its own channels, so it can be flipped if it leads by less than twice eps."""
    x = 0.2 + 0.6 * torch.rand(6, classes, 5, 7)
    y, top = x.argmax(dim=1), x.topk(2, dim=1).values
    return x, y, top[:, 0] - top[:, 1] > 0.2


def difference(x):
    return 5 * (x[:, 1:] - x[:, :1])


OUTPUTS = {
    "logits": lambda x: 5 * x,
    "scaled": lambda x: 2000 * x,
    "softmax": lambda x: (500 * x).softmax(dim=1),
    "torchvision's": lambda x: {"out": 5 * x, "aux": -x},
    "one channel": difference,
    "no channel axis": lambda x: difference(x)[:, 0],
    "sigmoid": lambda x: (100 * difference(x)).sigmoid(),
}


@pytest.mark.parametrize("outputs", OUTPUTS)
def test_every_pixel_within_reach_is_flipped_whatever_the_model_returns(outputs):
    x, y, is_robust = pixels()
    assert torch.equal(PGD(0.1, task=Segmentation())(OUTPUTS[outputs], x, y).argmax(dim=1) == y, is_robust)


@pytest.mark.parametrize(
    "form", [lambda y: y[:, None], torch.Tensor.byte, torch.Tensor.float, lambda y: F.one_hot(y).movedim(-1, 1)]
)
def test_masks_in_any_form(form):
    x, y, _ = pixels(3)
    attack = PGD(0.1, 3, task=Segmentation())
    assert torch.equal(attack(OUTPUTS["logits"], x, form(y)), attack(OUTPUTS["logits"], x, y))


@pytest.mark.parametrize(
    "attack", [APGD(0.1, 10, task=Segmentation(255)), SEA(0.1, 20, task=Segmentation(255))], ids=["APGD", "SEA"]
)
def test_ignored_pixels_count_for_nothing(attack):
    x, y, is_robust = pixels(3)
    y[:, :2], y[0] = 255, 255
    attacked = attack(OUTPUTS["logits"], x, y)
    assert torch.equal(attacked.argmax(dim=1) == y, is_robust & (y != 255))
    assert (attacked - x).abs().max() <= 0.1 + 1e-6


def test_the_scale_of_the_logits_does_not_decide_the_result():
    net, x = nn.Conv2d(2, 3, 3, padding=1), torch.rand(8, 2, 12, 12)
    y = net(x - 0.5).argmax(dim=1)

    def accuracy(scale):
        attacked = PGD(0.03, task=Segmentation())(lambda x: scale * net(x - 0.5), x, y)
        return (net(attacked - 0.5).argmax(dim=1) == y).float().mean().item()

    assert 0.3 < accuracy(1) < 0.9
    assert [accuracy(1e-3), accuracy(1e4)] == pytest.approx([accuracy(1)] * 2, abs=0.02)


def test_an_image_that_is_all_wrong_is_not_taken_for_a_masked_gradient(recwarn):
    x, y, _ = pixels()
    attacked = PGD(0.01, task=Segmentation())(OUTPUTS["logits"], x, 1 - y)
    assert torch.equal(attacked.argmax(dim=1), y)
    assert not recwarn


def test_sea_spends_its_first_steps_in_wider_balls():
    radii, (x, y, _) = [], pixels()

    def model(inputs):
        if inputs.requires_grad and len(inputs) == len(x):
            radii.append(round((inputs - x).abs().max().item() / 0.05, 1))
        return 5 * inputs

    SEA(0.05, 10, tuned=False)(model, x, y)
    assert radii == 3 * [2, 2, 2, 1.5, 1.5, 1.5, 1, 1, 1, 1]


@pytest.mark.parametrize(
    ("attack", "change", "message"),
    [
        (PGD(0.1), lambda y: y, r"task=Segmentation\(\)"),
        (PGD(0.1, task=Segmentation()), lambda y: 255 * y, r"Segmentation\(ignore_index=255\)"),
        (PGD(0.1, task=Segmentation()), lambda y: y / 255, "PILToTensor"),
        (PGD(0.1, task=Segmentation()), lambda y: y[:, :3], "Upsample"),
        (PGD(0.1, task=Segmentation()), lambda y: torch.ones(6, 2, 5, 7), r"MultiLabel\(\)"),
        (PGD(0.1, task=Regression()), lambda y: y, "a target for each output"),
        (PGD(0.1, task=Regression()), lambda y: torch.full((6, 2, 5, 7), torch.nan), "NaN"),
        (PGD(0.1, task=MultiLabel()), lambda y: y, "a 0 or 1 for each output"),
        (PGD(0.1, task=MultiLabel()), lambda y: -torch.ones(6, 2, 5, 7), "from 0 to 1"),
    ],
)
def test_targets_that_do_not_fit_the_task(attack, change, message):
    x, y, _ = pixels()
    with pytest.raises(ValueError, match=message):
        attack(OUTPUTS["logits"], x, change(y))


@pytest.mark.parametrize("attack", [Triage(0.1), AutoAttack(0.1), FAB(0.1), MinimumNorm(), PGD(0.1, targeted=True)])
def test_an_attack_that_needs_classes_says_so(attack):
    with pytest.raises(ValueError, match=r"needs classes.*(PGD or APGD|into its loss)"):
        WorstCase([attack], task=Regression())


def test_square_needs_no_classes():
    x, y = torch.full((4, 3), 0.5), torch.full((4,), 1.4)
    attacked = Square(0.1, 100, task=Regression())(lambda x: x.detach().sum(dim=1), x, y)
    torch.testing.assert_close(attacked, x + 0.1)
