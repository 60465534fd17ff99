"""Models that hide their gradients are flagged and then broken; and the accuracy curve."""

import warnings

import pytest
import torch
from torch import nn

from lightning_robust import Ensemble, InputSpace, RobustnessWarning
from lightning_robust.attacks import APGD, BPDA, FGSM, MORA, PGD, AutoAttack, TorchAttack, WorstCase
from lightning_robust.metrics import AccuracyCurve, AdversarialAccuracy, MaskingChecks
from tests.support import Function, counting, fitted, samples, small_cnn, survivors

EPS = 0.1
STRONG = AutoAttack(EPS, steps=20, queries=100)


def cross_entropy_pgd(model, x, y, eps):
    adversarial = x
    for _ in range(10):
        adversarial = adversarial.detach().requires_grad_()
        (gradient,) = torch.autograd.grad(nn.functional.cross_entropy(model(adversarial), y), adversarial)
        adversarial = (adversarial + eps / 4 * gradient.sign()).clamp(x - eps, x + eps).clamp(0, 1)
    return adversarial


PLAIN_PGD = TorchAttack(cross_entropy_pgd, eps=EPS)


def checked(model, attack=PLAIN_PGD, **settings):
    """The shares and the names of the findings, each of which must also have been a warning."""
    checks = MaskingChecks(attack, queries=100, **settings)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        checks.update(model, *samples(200, seed=1))
        shares, findings = checks.compute(), checks.findings()
    assert [str(w.message).split("'")[1] for w in caught if "Masking check" in str(w.message)] == list(findings)
    assert shares["flags"] == len(findings)
    return shares, set(findings)


def accuracy(attack, model):
    return AdversarialAccuracy(attack)(model, *samples(200, seed=1))


def test_an_honest_model_gives_no_finding_and_the_figures_of_each_attack(model):
    shares, findings = checked(model, APGD(EPS, 20, targets=3), surrogate=fitted(small_cnn()))
    assert findings == set()
    assert "members" not in shares
    assert shares["white_box"] == accuracy(APGD(EPS, 20, targets=3), model)
    assert shares["one_step"] == accuracy(FGSM(EPS), model)
    assert 0 == shares["unbounded"] < shares["white_box"] < shares["transfer"] < shares["clean"]


@pytest.mark.parametrize(
    ("function", "strong", "expected"),
    [
        (lambda net, x: 1000 * net(x), STRONG, {"saturated", "only_one_step"}),
        pytest.param(
            lambda net, x: net((255 * x).round() / 255), BPDA(STRONG), {"zero_gradients"}, marks=pytest.mark.slow
        ),
    ],
    ids=["logits times 1,000", "rounding"],
)
def test_a_trick_fools_plain_pgd_but_is_flagged_and_gains_nothing(model, function, strong, expected):
    tricky, honest = Function(model, function), accuracy(STRONG, model)
    shares, findings = checked(tricky, surrogate=fitted(small_cnn()))
    assert shares["white_box"] > honest + 0.3
    assert findings == expected | {"only_black_box", "only_transfer", "unbounded"}
    assert abs(accuracy(strong, tricky) - honest) <= 0.02


def test_a_vote_fools_plain_pgd_but_is_flagged_and_gains_nothing():
    members = [fitted(small_cnn(), 80) for _ in range(3)]
    vote, softened = Ensemble(members, "vote"), Ensemble(members, "probabilities")
    shares, findings = checked(vote)
    strong = accuracy(WorstCase([MORA(EPS, 20), STRONG]), vote)
    assert shares["white_box"] > strong + 0.02
    assert findings >= {"only_black_box", "only_members"}
    assert checked(vote, MORA(EPS, 20))[0]["only_members"] <= 0.01
    assert strong <= accuracy(PLAIN_PGD, softened)


@pytest.mark.slow
def test_the_checks_tell_honest_gradients_from_hidden_ones_in_l1(model):
    apgd = APGD(0.7, norm="l1", targets=3)
    shares, findings = checked(model, apgd)
    assert findings == set()
    assert 0 == shares["unbounded"] < shares["white_box"] <= shares["black_box"] < shares["clean"]
    assert "only_black_box" in checked(Function(model, lambda net, x: net((255 * x).round() / 255)), apgd)[1]
    members = nn.ModuleList(fitted(small_cnn(), 80) for _ in range(3))
    vote = Function(members, lambda nets, x: sum(nn.functional.one_hot(net(x).argmax(dim=1), 4) for net in nets) + 0.0)
    assert "only_members" in checked(vote, apgd)[1]


def test_a_step_outside_torch_is_flagged_until_bpda_passes_through_it(model):
    stepped = nn.Sequential(Function(None, lambda _, x: torch.from_numpy((255 * x.numpy()).round() / 255)), model)
    assert {"zero_gradients", "only_black_box"} <= checked(stepped, PGD(EPS, 3))[1]
    assert checked(stepped, BPDA(APGD(EPS, 20, targets=3), "0"))[1] == set()


def test_steps_that_are_too_short_lose_to_one_step(model):
    assert "only_one_step" in checked(model, PGD(EPS, 2, step_size=0.001))[1]


def test_random_outputs_are_a_finding(model):
    shares, findings = checked(Function(model, lambda net, x: net(x + 0.05 * torch.randn_like(x))), PGD(EPS, 3))
    assert shares["random_outputs"] > 0.95
    assert "random_outputs" in findings


def test_the_curve_equals_separate_attacks_for_less_work(model):
    (x, y), radii, (counted, sizes) = samples(200, seed=1), [0.2, 0, 0.05, 0.1, 0.15, 0.3], counting(model)
    curve = AccuracyCurve(PGD(0.5, 10, step_size=0.1, early_stop=False), radii)(counted, x, y)
    work, sizes[:] = sum(sizes), []
    attacks = [PGD(eps, 10, step_size=eps / 5, early_stop=False) for eps in sorted(radii)]
    survived = torch.stack([survivors(attack, counted, x, y) for attack in attacks])
    assert list(curve) == ["eps_0", "eps_0.05", "eps_0.1", "eps_0.15", "eps_0.2", "eps_0.3"]
    torch.testing.assert_close(torch.stack(list(curve.values())), survived.float().mean(dim=1))
    assert work < 0.6 * sum(sizes)


def test_the_curve_does_not_rise_where_the_attack_overshoots():
    def wrong_in_a_band(x):
        return 0.05 - (x[:, 0] - 0.6).abs()

    x, y = torch.full((1, 1), 0.5), torch.tensor([0])
    assert [
        survivors(FGSM(eps), lambda x: torch.stack([0 * x[:, 0], wrong_in_a_band(x)], 1), x, y) for eps in (0.1, 0.3)
    ] == [0, 1]
    curve = AccuracyCurve(FGSM(0.1), [0.01, 0.1, 0.3])
    assert list(curve(wrong_in_a_band, x, y).values()) == [1, 0, 0]
    assert curve.plot()[1].lines[0].get_xydata().tolist() == [[0.01, 1], [0.1, 0], [0.3, 0]]


def test_a_curve_reaches_through_wrappers(model):
    with pytest.warns(RobustnessWarning, match="met no step"):
        curve = AccuracyCurve(BPDA(WorstCase([FGSM(0.01), PGD(0.01)])), [EPS])(model, *samples(200, seed=1))
    assert curve["eps_0.1"] == accuracy(WorstCase([FGSM(EPS), PGD(EPS)]), model)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: AccuracyCurve(PGD(0.1), []), "list of numbers"),
        (lambda: AccuracyCurve(PGD(0.1), [2, 8]), "8/255"),
        (lambda: AccuracyCurve(PGD(0.1), [-0.1]), "at least 0"),
        (lambda: AccuracyCurve(WorstCase([PGD(0.1), PGD(1, norm="l2")]), [0.1]), "one eps and norm"),
        (lambda: MaskingChecks(lambda model, x, y: x), r"TorchAttack\(function, eps="),
        (lambda: AccuracyCurve(TorchAttack(lambda model, x, y: x, eps=0.1), [0.2]), "parameter named eps"),
        (lambda: MaskingChecks(PGD(0)), "eps above 0"),
    ],
)
def test_bad_settings(build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build()


def test_a_table_whose_model_embeds_a_fixed_column_is_refused():
    net, embedding = torch.nn.Linear(3, 2), torch.nn.Embedding(2, 2)
    x, space = torch.rand(8, 3).round(), InputSpace(bounds=None, mask=[True, True, False])
    with pytest.raises(ValueError, match="may use as indices"):
        MaskingChecks(PGD(0.1, space=space))(lambda x: net(x) + embedding(x[:, 2].long()), x, x[:, 0].long())
