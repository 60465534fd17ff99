"""MORA, the member attacks, EOT and BPDA, against gradients written by hand and against the attacks they improve on."""

import logging

import pytest
import torch
from torch import nn
from torchvision.transforms import InterpolationMode
from torchvision.transforms.functional import rotate

from lightning_robust import Ensemble, InputSpace, RobustnessWarning
from lightning_robust.attacks import (
    APGD,
    BPDA,
    EOT,
    FGSM,
    MORA,
    PGD,
    DropOne,
    RandomMember,
    SummedLogits,
    Transfer,
    WorstCase,
)
from lightning_robust.attacks._ensemble.member_tap import tap_members
from lightning_robust.attacks._ensemble.mora import reweighed_logits
from lightning_robust.core.probe.probed_model import ProbedModel
from tests.contracts.matrix import matrix
from tests.support import Function, fitted, samples, small_cnn, survivors


@pytest.fixture(scope="module")
def members():
    torch.manual_seed(1)
    hidden = [nn.Sequential(nn.Flatten(), nn.Linear(16, 6), nn.Tanh(), nn.Linear(6, 4)) for _ in range(2)]
    return [fitted(net, 80).eval() for net in (small_cnn(), *hidden)]


def one_step(function, x, y, eps=0.1):
    x = x.clone().requires_grad_()
    (gradient,) = torch.autograd.grad(nn.functional.cross_entropy(function(x.double()), y), x)
    return (x.detach() + eps * gradient.sign()).clamp(0, 1)


@pytest.mark.slow
@pytest.mark.parametrize("combine", ["logits", "probabilities", "vote"])
@pytest.mark.parametrize(("norm", "eps"), [("linf", 0.1), ("l2", 0.35)])
def test_mora_is_at_or_below_pgd_and_apgd(members, combine, norm, eps):
    model, (x, y) = Ensemble(members, combine), samples(300, seed=1)
    mora, *others = (survivors(kind(eps, 20, norm=norm), model, x, y).sum() for kind in (MORA, PGD, APGD))
    assert 10 < mora <= min(others)
    assert combine != "vote" or mora < min(others)


@pytest.mark.parametrize(("combine", "tau"), [("logits", 0), ("probabilities", 0.2), ("vote", 0.8)])
def test_members_are_weighed_by_their_sensitivity_to_the_rival(combine, tau):
    members, ensemble, y = 3 * torch.randn(3, 40, 5).double(), torch.randn(40, 5).double(), torch.randint(5, (40,))
    result = reweighed_logits(members, ensemble, y, combine, 0.25)
    for z, e, label, row in zip(members.unbind(1), ensemble, y, result, strict=True):
        rival = max((c for c in range(5) if c != label), key=e.__getitem__)
        softened = (z.requires_grad_() * tau).softmax(dim=1)
        sensitivity = torch.autograd.grad((softened[:, rival] - softened[:, label]).sum(), z)[0][:, rival]
        weights = (sensitivity if tau else torch.ones(3).double()) * (z[:, label] > z[:, rival])
        if weights.any():
            mean = weights @ z / weights.sum()
            gaps = [v.topk(2).values.diff().abs() for v in (mean, e)]
            torch.testing.assert_close(row, 0.25 * mean / gaps[0] + 0.75 * e / gaps[1])
    assert result.isfinite().all()


OWN_COMBINATIONS = {
    "logits": lambda logits: logits.sum(dim=0),
    "probabilities": lambda logits: logits.softmax(dim=2).mean(dim=0).log(),
    "vote": lambda logits: nn.functional.one_hot(logits.argmax(dim=2), 4).sum(dim=0).float(),
}


@pytest.mark.parametrize("combine", OWN_COMBINATIONS)
def test_mora_on_a_users_own_ensemble_that_normalises_first(members, combine):
    shifted = nn.ModuleList(Function(member, lambda net, x: net(x / 2 + 0.5)) for member in members)
    model = Function(shifted, lambda nets, x: OWN_COMBINATIONS[combine](torch.stack([net(2 * x - 1) for net in nets])))
    x, y = samples(200, seed=1)
    with tap_members(ProbedModel(model, x), x, None) as tap:
        assert tap.combine == combine
    own, ours = (survivors(MORA(0.1, 10), net, x, y).sum() for net in (model, Ensemble(members, combine)))
    assert abs(own - ours) <= 4 < 200 - ours  # ties between votes are settled differently
    assert not any("forward" in vars(member) for member in shifted)


def test_mora_takes_the_fast_path_to_the_same_verdicts(members, caplog):
    model, (x, y) = Ensemble(members, "vote"), samples(300, seed=1)
    with caplog.at_level(logging.DEBUG, "lightning_robust.attacks"):
        tuned, plain = (survivors(MORA(0.1, 10, tuned=tuned), model, x, y) for tuned in (True, False))
    assert caplog.messages == ["The attack takes the fast path."]
    assert (tuned != plain).sum() <= 1


@pytest.mark.parametrize("combine", ["logits", "probabilities"])
def test_member_attacks_follow_the_gradients_that_they_name(combine):
    nets = [nn.Sequential(nn.Flatten(), nn.Linear(16, 4)).double() for _ in range(3)]
    model, (x, y) = Ensemble(nets, combine), samples(90)
    x = x.double()
    summed = one_step(lambda x: sum(net(x) for net in nets), x, y)
    torch.testing.assert_close(SummedLogits(FGSM(0.1))(model, x, y), summed)
    rest = [Ensemble(nets[:i] + nets[i + 1 :], combine) for i in range(3)]
    for wrap, sources in ((RandomMember, nets), (DropOne, rest)):
        result = wrap(FGSM(0.1))(model, x, y)
        matches = torch.stack([(one_step(source, x, y) - result).flatten(1).norm(dim=1) < 1e-9 for source in sources])
        assert matches.any(dim=0).all()
        assert ((matches.sum(dim=1) - 30).abs() < 16).all()


def test_the_member_is_drawn_anew_at_each_step():
    nets = [nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False)]
    for net, weight in zip(nets, ([[0.0, 0], [1, 0]], [[0.0, 0], [0, 1]]), strict=True):  # each sees one feature
        net.weight.data = torch.tensor(weight)
    x, attack = torch.rand(20, 2) / 2, PGD(0.4, 20, 0.01, early_stop=False, random_start=False)
    moves = RandomMember(attack)(Ensemble(nets), x, torch.zeros(20)) - x
    torch.testing.assert_close(moves.sum(dim=1), torch.full((20,), 0.2))
    assert (moves > 0).all()


def test_eot_follows_the_mean_gradient_over_transformed_pixels():
    space, weight, scales = InputSpace(mean=0.5, std=0.25), torch.randn(16), []
    x = torch.rand(3, 16) / 2 + 0.25

    def transform(pixels):
        assert 0.2 < pixels.min() < pixels.max() < 0.8
        scales.append(torch.randn(16))
        return pixels * scales[-1]

    attack = EOT(FGSM(0.1), 7, transform=transform, space=space)
    result = space.to_pixels(attack(lambda x: x @ weight, space.from_pixels(x), torch.zeros(3)))
    assert len(torch.stack(scales).unique(dim=0)) == 7
    torch.testing.assert_close(result, x + 0.1 * (weight * sum(scales)).sign())


def test_eot_over_rotations_survives_fresh_rotations():
    weight, x = torch.randn(1, 12, 12), torch.rand(30, 1, 12, 12) / 2 + 0.25

    def model(x):
        return (x * weight).sum(dim=(1, 2, 3))

    def gain(attack):
        delta = attack(model, x, torch.zeros(30)) - x
        return torch.stack([model(rotate(delta, a, InterpolationMode.BILINEAR)) for a in range(-29, 30, 2)]).mean()

    mean_weight = torch.stack([rotate(weight, a, InterpolationMode.BILINEAR) for a in range(-29, 30, 2)]).mean(dim=0)
    rotated = gain(EOT(FGSM(0.1), 100, degrees=30))
    assert rotated > 0.9 * 0.1 * mean_weight.abs().sum()
    assert rotated > 1.1 * gain(FGSM(0.1))


@matrix(kind=([PGD, APGD], [APGD]))
def test_eot_sees_through_a_model_that_adds_noise_to_its_gradient(model, kind):
    def noisy(net, x):
        return net(x + 0.01 * torch.randn_like(x) + 8 * torch.randn_like(x) * (x - x.detach()))

    x, y = samples(200, seed=1)
    honest = survivors(kind(0.1, 10), model, x, y).float().mean()
    alone, averaged = (
        survivors(attack, Function(model, noisy), x, y).float().mean()
        for attack in (EOT(kind(0.1, 10), 1), EOT(kind(0.1, 10), 60))
    )
    assert alone > honest + 0.3
    assert averaged < (alone + honest) / 2


def test_on_a_random_model_a_lucky_weak_attack_does_not_replace_a_strong_one(model):
    noisy, (x, y) = Function(model, lambda net, x: net(x + 0.2 * torch.randn_like(x))), samples(300, seed=1)
    strong = EOT(PGD(0.08, 5), 5)
    result = WorstCase([strong, FGSM(0.001)])(noisy, x, y)
    assert ((result - x).flatten(1).abs().amax(dim=1) > 0.01).all()


def test_bpda_keeps_the_gradient_of_an_interpolation(model):
    def lookup(_, x):  # of the identity
        place, table = 4 * x, torch.arange(6) / 4
        below = place.floor()
        return 1.2 * torch.lerp(table[below.long()], table[below.long() + 1], place - below) - 0.2 * x

    x, y = samples(30)
    result = BPDA(FGSM(0.1))(nn.Sequential(Function(None, lookup), model), x, y)
    torch.testing.assert_close(result, FGSM(0.1)(model, x, y))


def test_mora_on_a_compiled_ensemble(members):
    model, attack, (x, y) = Ensemble(members), MORA(0.1, 2), samples(10)
    assert torch.equal(attack(torch.compile(model, backend="eager"), x, y), attack(model, x, y))


class OwnCall(PGD):
    def __call__(self, model, x, y):
        return super().__call__(model, x, y)


class LeavesTorch(nn.Module):
    def forward(self, x):
        return torch.from_numpy((32 * x.numpy()).round() / 32)


ROUNDINGS = {
    "method": (Function(None, lambda _, x: (32 * x).round() / 32), ()),
    "function": (Function(None, lambda _, x: torch.floor(32 * x + 0.5) / 32), ()),
    "in place": (Function(None, lambda _, x: x.mul(32).round_().div_(32)), ()),
    "integers": (Function(None, lambda _, x: (32 * x + 0.5).long() / 32), "0"),
    "no_grad": (Function(None, torch.no_grad()(lambda _, x: (32 * x).round() / 32)), "0"),
    "numpy": (LeavesTorch(), ["0"]),
}


@pytest.mark.parametrize("name", ROUNDINGS)
def test_bpda_gives_the_straight_through_gradient(model, name):
    (step, through), (x, y) = ROUNDINGS[name], samples(30)
    by_hand = one_step(lambda x: model((x + ((32 * x).round() / 32 - x).detach()).float()).double(), x, y)
    torch.testing.assert_close(BPDA(FGSM(0.1), through)(nn.Sequential(step, model), x, y), by_hand)
    assert "forward" not in vars(step)


def test_bpda_on_the_fast_path_and_around_other_wrappers(members, caplog):
    model, (x, y) = nn.Sequential(ROUNDINGS["method"][0], Ensemble(members, "vote")), samples(300, seed=1)
    honest = survivors(MORA(0.1, 10), model[1], x, y).float().mean()
    with caplog.at_level(logging.DEBUG, "lightning_robust.attacks"):
        assert survivors(BPDA(MORA(0.1, 10)), model, x, y).float().mean() <= honest + 0.05
    assert caplog.messages == ["The attack takes the fast path."]
    inner, outer = (attack(model, x, y) for attack in (DropOne(BPDA(FGSM(0.1))), BPDA(DropOne(FGSM(0.1)))))
    assert torch.equal(inner, outer)


@pytest.mark.parametrize(("attack", "message"), [(BPDA(FGSM(0.1)), "met no step"), (EOT(FGSM(0.1)), "nothing to av")])
def test_a_wrapper_that_changes_nothing_says_so(model, attack, message):
    with pytest.warns(RobustnessWarning, match=message):
        attack(model, *samples(4))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: MORA(0.1), "Found no ensemble"),
        (lambda: MORA(0.1, combine="max"), "'vote'"),
        (lambda: EOT(lambda model, x, y: x), "cannot reach into"),
        (lambda: RandomMember(OwnCall(0.1)), "cannot reach into"),
        (lambda: DropOne(Transfer(PGD(0.1), small_cnn())), r"Transfer\(DropOne"),
        (lambda: EOT(EOT(FGSM(0.1), degrees=5), degrees=5), "inside another"),
        (lambda: EOT(FGSM(0.1), transform=lambda x: x[:1]), "one entry for each input"),
        (lambda: BPDA(FGSM(0.1), "head"), "not a submodule"),
        (lambda: BPDA(FGSM(0.1), "0"), "shape of its input"),
    ],
)
def test_bad_settings(model, build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build()(model, *samples(4))
