"""APGD, FAB, Square, AutoAttack and WorstCase against closed forms, an optimiser and torchattacks."""

import itertools
import logging
import math
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize
from torch import nn

from lightning_robust import InputSpace, RobustnessWarning
from lightning_robust.attacks import APGD, FAB, FGSM, PGD, AutoAttack, Square, WorstCase
from lightning_robust.attacks._apgd import _reviews
from lightning_robust.attacks._fab import shortest_move
from lightning_robust.attacks._losses import logit_ratio
from lightning_robust.attacks._objective import Objective
from lightning_robust.attacks._oracle import GradientOracle
from lightning_robust.attacks._windows import LinfWindows, _bumps
from lightning_robust.callbacks import AdversarialTraining
from lightning_robust.core.probe.probed_model import ProbedModel
from lightning_robust.core.progress import listen_to_progress
from lightning_robust.metrics import AdversarialAccuracy
from tests.contracts.matrix import matrix
from tests.support import Function, Plain, counting, largest_gap, loader, make_trainer, samples, survivors, weights

DUAL_ORDERS = {"linf": 1, "l2": 2, "l1": math.inf}
SHORT = {"steps": 10, "queries": 30}


@pytest.mark.parametrize("norm", DUAL_ORDERS)
@pytest.mark.parametrize("settings", [{}, {"loss": "margin"}, {"loss": "ce", "targets": 1}])
@pytest.mark.parametrize("std", [None, (0.2, 1.0, 3.0)])
def test_apgd_takes_eps_times_the_dual_norm_from_a_linear_model(norm, settings, std):
    space = InputSpace(None) if std is None else InputSpace(None, mean=0.5, std=std)
    weight, x, y = torch.randn(3, 2).double(), torch.randn(6, 3, 2).double(), torch.tensor([0, 1] * 3)

    def model(x):
        return (space.to_pixels(x) * weight).sum(dim=(1, 2))

    change = model(APGD(0.3, 30, norm, early_stop=False, space=space, **settings)(model, x, y)) - model(x)
    torch.testing.assert_close(change, (1 - 2 * y).double() * 0.3 * weight.flatten().norm(DUAL_ORDERS[norm]))


@pytest.mark.parametrize("norm", DUAL_ORDERS)
@pytest.mark.parametrize(
    "build",
    [
        lambda **settings: APGD(steps=20, targets=4, loss="margin", **settings),
        lambda **settings: FAB(steps=5, **settings),
        lambda **settings: AutoAttack(**SHORT, **settings),
    ],
    ids=["APGD", "FAB", "AutoAttack"],
)
def test_the_exact_robust_accuracy_of_a_linear_classifier(norm, build):
    model, x = nn.Linear(16, 5).double(), torch.randn(300, 1, 4, 4).double()
    top, y = model(x.flatten(1)).max(dim=1)
    norms = (model.weight[y].unsqueeze(1) - model.weight).norm(DUAL_ORDERS[norm], dim=2)
    distance = ((top.unsqueeze(1) - model(x.flatten(1))) / norms).nan_to_num(math.inf).amin(dim=1)
    eps, model = distance.quantile(0.5).item(), nn.Sequential(nn.Flatten(), model)
    assert torch.equal(survivors(build(eps=eps, norm=norm, space=InputSpace(None)), model, x, y), distance > eps)


def test_square_reaches_the_best_corner_of_a_linear_model_without_gradients():
    weight, x = torch.randn(2, 3, 5), torch.rand(4, 2, 3, 5)
    result = Square(0.1, 600, early_stop=False)(lambda x: x.detach().flatten(1) @ weight.flatten(), x, torch.zeros(4))
    torch.testing.assert_close(result, (x + 0.1 * weight.sign()).clamp(0, 1))


@given(order=st.sampled_from([2, math.inf]), gain=st.floats(-4, 4), seed=st.integers(0, 10_000))
def test_the_move_to_a_hyperplane_is_the_shortest_in_the_box(order, gain, seed):
    generator = np.random.default_rng(seed)
    normal, lower = generator.normal(size=6) * (np.arange(6) > 0), -generator.random(6)
    rows = [torch.tensor(values).view(1, -1) for values in (normal, np.float64(gain), lower, lower + 1)]
    move = shortest_move(*rows, order)[0].numpy()
    least, most = (pick(normal * lower, normal * (lower + 1)).sum() for pick in (np.minimum, np.maximum))
    assert move @ normal == pytest.approx(np.clip(gain, least, most), abs=1e-9)
    assert ((lower <= move) & (move <= lower + 1)).all()
    if least < gain < most:  # the last variable bounds the others' sizes
        best = optimize.minimize(
            lambda v: v[:6] @ v[:6] if order == 2 else v[6],
            np.zeros(7),
            bounds=[*zip(lower, lower + 1, strict=True), (0, 1)],
            constraints=[
                {"type": "eq", "fun": lambda v: v[:6] @ normal - gain},
                {"type": "ineq", "fun": lambda v: np.concatenate([v[6] - v[:6], v[6] + v[:6]])},
            ],
            tol=1e-12,
        )
        assert np.linalg.norm(move, order) == pytest.approx(np.linalg.norm(best.x[:6], order), abs=1e-4)


def test_the_published_settings_and_schedule():
    x = torch.zeros(1, 3, 8, 8)
    parts = AutoAttack(0.1)._parts(ProbedModel(lambda x: x.flatten(1)[:, :10], x), x)
    assert list(parts) == ["APGD-CE", "APGD-T", "FAB-T", "Square"]
    ce, aimed, fab, square = parts.values()
    assert (ce.loss, ce.steps, ce.targets, aimed.loss, aimed.steps, aimed.targets) == ("ce", 100, 0, "dlr", 100, 9)
    assert (fab.steps, fab.targets, square.queries, square.first_area) == (100, 9, 5000, 0.8)
    assert list(_reviews(100)) == [22, 41, 57, 70, 80, 87, 93, 99]


@pytest.mark.parametrize(("given", "targets"), [(None, (5, 9)), (9, (9, 9)), (2, (2, 2))])
def test_the_published_settings_in_l1(given, targets):
    x = torch.zeros(1, 3, 8, 8)
    parts = AutoAttack(12, "l1", targets=given)._parts(ProbedModel(lambda x: x.flatten(1)[:, :10], x), x)
    ce, aimed, fab, square = parts.values()
    assert {part.norm for part in parts.values()} == {"l1"}
    assert (ce.loss, ce.steps, ce.restarts, aimed.loss, aimed.steps, aimed.restarts) == ("ce", 100, 5, "dlr", 100, 1)
    assert (aimed.targets, fab.targets, square.queries) == (*targets, 5000)


@pytest.mark.parametrize(
    ("attack", "halvings"),
    [
        (AutoAttack(1e-3, steps=1, targets=1, queries=250), [10, 50, 200]),
        (Square(1e-3, 250), [-1, 0, 4, 11, 24, 49, 99, 149, 199]),  # the published points over 40
    ],
)
def test_only_outside_autoattack_does_square_rescale_its_schedule(attack, halvings, monkeypatch):
    areas, x = [], torch.tensor([0.9, 0.3, 0.2, 0.1]).view(1, 1, 2, 2)
    monkeypatch.setattr(LinfWindows, "redraw", lambda _, feasible, delta, area, *draws: areas.append(area) or delta)
    attack(lambda x: 3 * x.flatten(1), x, torch.tensor([0]))
    assert areas == [0.8 / 2 ** sum(query > last for last in halvings) for query in range(249)]


def test_losses_and_patterns_equal_torchattacks(model, torchattacks):
    logits, y = torch.randn(50, 6), torch.randint(6, (50,))
    torch.testing.assert_close(logit_ratio(Objective(y), logits), torchattacks.APGD(model).dlr_loss(logits, y))
    theirs = torchattacks.APGDT(model).dlr_loss_targeted(logits, y, (y + 1) % 6)
    torch.testing.assert_close(logit_ratio(Objective(y, rivals=(y + 1) % 6), logits), theirs)
    for side in (3, 6, 9):
        pattern = torchattacks.Square(model).eta(side).flatten()
        assert (_bumps((side, side), torch.device("cpu")) - pattern).abs().amax(dim=1).min() < 1e-6


@matrix(
    name=(["ce", "dlr", "APGDT", "FAB", "Square"], ["APGDT", "FAB", "Square"]),
    norm=(["linf", "l2"], []),
    also=[("ce", "linf"), ("dlr", "l2")],
)
def test_no_weaker_than_torchattacks(model, torchattacks, name, norm):
    (x, y), eps = samples(600, seed=1), {"linf": 0.08, "l2": 0.3}[norm]
    if name == "Square":  # torchattacks' l2 version needs five rows
        x, model = x.repeat_interleave(2, 2).repeat_interleave(2, 3), nn.Sequential(nn.AvgPool2d(2), model).eval()
        eps *= 2 if norm == "l2" else 1

    def accuracies(seed):
        shared = {"model": model, "eps": eps, "norm": norm.capitalize(), "seed": seed}
        if name == "Square":
            ours, peer = Square(eps, 200, norm, seed=seed), torchattacks.Square(**shared, n_queries=200)
        elif name == "FAB":
            ours, peer = FAB(eps, 10, norm), torchattacks.FAB(**shared, steps=10, multi_targeted=True, n_classes=4)
        elif name == "APGDT":
            ours, peer = APGD(eps, 20, norm, targets=9, seed=seed), torchattacks.APGDT(**shared, steps=20, n_classes=4)
        else:
            ours, peer = APGD(eps, 20, norm, loss=name, seed=seed), torchattacks.APGD(**shared, steps=20, loss=name)
        theirs = survivors(lambda _, x, y: peer(x, y), model, x, y).float().mean()
        return AdversarialAccuracy(ours)(model, x, y), theirs

    # A single run's start moves its accuracy by about 0.6 points, more than the margin, so means are compared.
    seeds = range(10 if name in ("ce", "dlr") else 1)
    ours, theirs = torch.tensor([accuracies(seed) for seed in seeds]).mean(dim=0)
    assert 0.1 < theirs < 0.95
    assert ours <= theirs + 0.005


@pytest.mark.parametrize("attack", [APGD(0.5, 10, targeted=True), Square(0.5, 200, targeted=True)])
def test_a_targeted_attack_reaches_its_target(model, attack):
    x, y = samples(20, seed=1)
    assert torch.equal(model(attack(model, x, (y + 1) % 4)).argmax(dim=1), (y + 1) % 4)


def test_square_keeps_to_its_queries_and_spends_none_on_broken_samples(model):
    x, (counted, sizes) = samples(19, seed=1)[0], counting(model)
    Square(0.01, 50)(counted, x, model(x).argmax(dim=1))
    assert sizes.count(19) == 1 + 50  # the clean input first
    sizes.clear()
    Square(0.01, 50)(counted, x, model(x).argmin(dim=1))
    assert sizes.count(19) == 1


@pytest.mark.parametrize("attack", [APGD(0.1, 10, targets=4), FAB(0.1, 5), Square(0.1, 30)])
def test_masked_classes_do_not_disturb_the_attack(model, attack):
    masked = Function(model, lambda net, x: nn.functional.pad(net(x), (0, 1), value=-torch.inf))
    x, y = samples(100, seed=1)
    assert torch.equal(survivors(attack, masked, x, y), survivors(attack, model, x, y))


def test_every_part_takes_the_fast_path(caplog):
    net = nn.Sequential(nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Flatten(), nn.Linear(16 * 14 * 14, 4))
    x = torch.rand(20, 3, 16, 16)
    with caplog.at_level(logging.DEBUG, "lightning_robust.attacks"):
        AutoAttack(1e-5, steps=10, targets=1, queries=10)(net, x, net(x).argmax(dim=1))
    assert caplog.messages == ["The attack takes the fast path."] * 4


@pytest.mark.parametrize("attack", [APGD(0.1, 10), Square(0.1, 50)])
def test_an_error_that_only_the_sped_up_model_makes_does_not_end_the_search(model, attack, monkeypatch):
    x, y = samples(100, seed=1)
    expected, honest = survivors(attack, model, x, y), GradientOracle._averaged
    passes = itertools.count(1)

    def lies_at_first(oracle, one_pass, count):
        oracle.was_sped_up = True
        logits, *gradient = honest(oracle, one_pass, count)
        return [logits.roll(1, dims=1) if next(passes) == 2 else logits, *gradient]

    monkeypatch.setattr(GradientOracle, "_averaged", lies_at_first)
    assert survivors(attack, model, x, y).sum() <= expected.sum() + 2 < 50


@pytest.mark.parametrize(
    ("outputs", "shape", "parts"),
    [
        (1, (1, 4, 4), ["APGD-CE", "APGD-T (margin)", "FAB-T", "Square"]),
        (3, (1, 4, 4), ["APGD-CE", "APGD-T (margin)", "FAB-T", "Square"]),
        (4, (16,), ["APGD-CE", "APGD-T", "FAB-T", "Square (reshaped)"]),
        (2, (2, 2, 2, 2), ["APGD-CE", "APGD-T (margin)", "FAB-T", "Square (reshaped)"]),
    ],
)
def test_autoattack_says_which_parts_it_runs(outputs, shape, parts):
    model, x = nn.Sequential(nn.Flatten(), nn.Linear(16, outputs)), torch.rand(30, *shape)
    model[1].bias.data = -model[1].weight.data.sum(dim=1) / 2
    y = model(x).argmax(dim=1) if outputs > 1 else (model(x)[:, 0] > 0).long()
    with pytest.warns(RobustnessWarning, match="AutoAttack departs") as caught:
        result = AutoAttack(0.06, **SHORT).run(model, x, y)
    assert result.attacks == parts
    assert str(parts) in str(caught[0].message)
    assert {None, "APGD-CE"} <= set(result.broken_by) <= {None, *parts}


def test_worst_case_passes_on_only_the_standing_and_names_who_broke_each(model):
    (x, y), seen = samples(200, seed=1), []
    y[:5] = model(x[:5]).argmin(dim=1)
    attacks = [FGSM(0.05), PGD(0.08), PGD(0.12)]

    def spy(model, x, y):
        seen.append(x)
        return x

    result = WorstCase([*attacks[:2], spy, attacks[2]]).run(model, x, y)
    survived = torch.stack([model(x).argmax(dim=1) == y, *(survivors(attack, model, x, y) for attack in attacks)])
    assert result.attacks == ["FGSM", "PGD", "spy", "PGD 2"]
    assert result.broken_by == [["clean", "FGSM", "PGD", "PGD 2", None][n] for n in survived.cumprod(dim=0).sum(dim=0)]
    assert len(set(result.broken_by)) == 5
    assert torch.equal(seen[0], x[survived[:3].all(dim=0)])
    assert torch.equal(model(result.inputs).argmax(dim=1) == y, survived.all(dim=0))


def test_worst_case_without_early_stop_keeps_the_strongest(model):
    x, y = samples(20, seed=1)
    result = WorstCase({"far": FGSM(0.3), "near": FGSM(0.2)}).without_early_stop()(model, x, y)
    torch.testing.assert_close(result, FGSM(0.3)(model, x, y))


def test_progress_rises_through_all_parts(model):
    shares = []
    with listen_to_progress(shares.append):
        AutoAttack(0.01, **SHORT)(model, *samples(8))
    assert shares == sorted(shares)
    assert shares[0] < 0.1
    assert shares[-1] == 1


@pytest.mark.parametrize("attack", [APGD(0.1, 2), WorstCase([FGSM(0.1), AutoAttack(0.1, steps=1, queries=2)])])
def test_training_with_warm_up_leaves_the_attack_as_it_was(attack):
    modules, before = [Plain(), Plain()], repr(attack)
    make_trainer(AdversarialTraining(attack, warmup_steps=2)).fit(modules[0], loader(16))
    make_trainer().fit(modules[1], loader(16))
    assert largest_gap(*map(weights, modules)) > 1e-3
    assert repr(pickle.loads(pickle.dumps(attack))) == before


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: APGD(0.1, loss="hinge"), "'dlr'"),
        (lambda: APGD(0.1, targets=9, targeted=True), "Give one"),
        (lambda: APGD(0.1, loss="dlr")(nn.Linear(2, 2), torch.rand(1, 2), torch.tensor([0])), 'loss="margin"'),
        (lambda: Square(0.1, queries=0), "queries must be at least 1"),
        (lambda: WorstCase([]), "list or dict of attacks"),
        (lambda: WorstCase(PGD(0.1)), "list or dict of attacks"),
        (lambda: WorstCase([PGD]), "needs an attack such as"),
        (lambda: WorstCase({"clean": PGD(0.1)}), "Choose another"),
        (lambda: WorstCase([PGD(0.1), PGD(0.1, targeted=True)]), "only one kind"),
    ],
)
def test_bad_settings(build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build()
