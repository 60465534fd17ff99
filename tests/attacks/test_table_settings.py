"""How settings for each feature are read, compared, printed and refused."""

import copy
import json
import math
import pickle

import numpy as np
import pytest
import torch
from sklearn import datasets
from sklearn.preprocessing import StandardScaler
from torch import nn

from lightning_robust import InputSpace
from lightning_robust.attacks import FGSM, PGD, Attack, AutoAttack, MinimumNorm, TorchAttack, Triage
from lightning_robust.attacks.internal import NoisyFGSM, threat_model_of
from lightning_robust.core.threat.threat_model import as_plain
from lightning_robust.corruptions import corrupt
from lightning_robust.geometric import Affine, GeometricAttack
from lightning_robust.metrics import CLEVER, AdversarialAccuracy, CorruptionAccuracy, DiversityDecomposition

X, Y = torch.tensor([[20.0, 0.5, 3000.0], [70.0, 0.25, 1000.0]]), torch.tensor([0, 0])
LOW, HIGH, EPS, MASK = [18, 0, 0], [99, 1, math.inf], [2, 0.125, 100], [True, False, True]
SPACE = InputSpace((LOW, HIGH), mask=MASK)


def model(x):
    """Always right, and less so as any feature grows."""
    total = (x.flatten(1) / 1000).sum(dim=1)
    return torch.stack([20 - total, total], dim=1)


class Column:
    """As a Series of pandas, which is no sequence, and is indexed by names."""

    def __init__(self, values):
        self.shape, self.tolist = (len(values),), lambda: values


@pytest.mark.parametrize(
    "kind",
    [tuple, np.array, torch.tensor, Column, lambda values: list(torch.tensor(values))],
)
def test_arrays_tensors_and_lists_mean_the_same(kind):
    attack = FGSM(kind(EPS), space=InputSpace((kind(LOW), kind(HIGH)), mask=kind(MASK)))
    assert {threat_model_of(attack)} == {threat_model_of(FGSM(EPS, space=SPACE))}
    torch.testing.assert_close(attack(model, X, Y) - X, torch.tensor([[2.0, 0, 100]] * 2))


def test_yaml_lists():
    parser = pytest.importorskip("jsonargparse").ArgumentParser(exit_on_error=False)
    parser.add_argument("--attack", type=Attack)
    settings = "{eps: [2, 0.125, 100], space: {bounds: [[18, 0, 0], [99, 1, .inf]], mask: [true, false, true]}}"
    config = parser.parse_args(["--attack", f"{{class_path: lightning_robust.attacks.PGD, init_args: {settings}}}"])
    assert repr(parser.instantiate(config).attack) == repr(PGD(EPS, space=SPACE))


def test_a_space_is_a_value():
    first, second = torch.zeros(2, 224, 224, dtype=torch.bool)
    first[100:110, 100:110] = second[101:111, 100:110] = True
    one, other = InputSpace(mask=first), InputSpace(mask=second)
    twins = pickle.loads(pickle.dumps(one)), copy.deepcopy(one), InputSpace(mask=first.numpy())
    first.fill_(True)
    assert len({one, other, *twins}) == len({repr(space) for space in (one, other, *twins)}) == 2
    assert len(repr(one)) < 150
    assert json.dumps(as_plain([SPACE.bounds, SPACE.mask]), allow_nan=False) == (
        "[[[18.0, 0.0, 0.0], [99.0, 1.0, null]], [true, false, true]]"
    )


def test_a_budget_contains_only_those_that_are_nowhere_larger():
    budget = threat_model_of(PGD(EPS, space=SPACE))
    others = ([2, 0, 99], 0.125, [1, 0.25, 1], 1, [0.1, 0.1])
    assert [budget.contains(threat_model_of(PGD(eps, space=SPACE))) for eps in others] == [1, 1, 0, 0, 0]
    assert not budget.contains(threat_model_of(PGD(EPS, space=InputSpace((LOW, HIGH)))))


@pytest.mark.parametrize(
    ("name", "attack"),
    [
        ("eps", PGD([1, 2], space=SPACE)),
        ("eps", AutoAttack([1, 2], space=SPACE)),
        ("bounds", PGD(1, space=InputSpace(([0, 0], 5000)))),
        ("mask", Triage(1, space=InputSpace(None, mask=[0, 1]))),
        ("mask", MinimumNorm(space=InputSpace(None, mask=[0, 1]))),
    ],
)
def test_a_wrong_shape_names_the_setting(name, attack):
    with pytest.raises(ValueError, match=rf"^{name} has shape \(2,\).*one sample, \(3,\)"):
        attack(model, X, Y)


@pytest.mark.parametrize(
    ("message", "mistake"),
    [
        ('needs norm="linf".*mask=', lambda: PGD(EPS, norm="l2")),
        ('needs norm="linf"', lambda: PGD(1, norm="l1")._replace(eps=EPS)),
        ("eps must be at least 0", lambda: PGD([1, -1])),
        ("eps must be at least 0", lambda: PGD([1, math.nan])),
        ("eps must be a number, or an array", lambda: PGD([1, "a"])),
        ("multiple of eps", lambda: PGD(EPS, step_size=[1, 1, 1])),
        (r"feature 1 has \[3, 2\]", lambda: InputSpace(([0, 3], [1, 2]))),
        (r"feature 0 has \[nan", lambda: InputSpace(([math.nan, 0], 1))),
        ("no bound, give -inf or inf", lambda: InputSpace((0, [1, None]))),
        ("all the lowest values", lambda: InputSpace([(0, 1), (0, 2), (0, 3)])),
        (r"shapes \(2,\) and \(3,\)", lambda: InputSpace(([0, 0], [1, 1, 1]))),
        ("numbers of columns", lambda: InputSpace(mask=[0, 2])),
        ("False everywhere", lambda: InputSpace(mask=[False, False])),
        ("1 for a constant", lambda: InputSpace(mean=[1, 2], std=[1, 0])),
        ("Every entry is fixed", lambda: PGD([0, 1, 0], space=SPACE)(model, X, Y)),
        ("a value for each feature", lambda: PGD(EPS)(model, X, Y)),
        (r"Feature 0 has the value 10, outside the bounds \[18, 99\]", lambda: PGD(EPS, space=SPACE)(model, X / 2, Y)),
        (r"shape \(3, 1, 1\)", lambda: PGD([0.1, 0.2, 0.3])(model, torch.rand(2, 3, 4, 4), Y)),
        ("within the bounds. It is in the same units", lambda: PGD(5, space=InputSpace((0, [1, 2])))),
        ("rounding step", lambda: AdversarialAccuracy(eps=[1, 1, 1e-9], space=SPACE)(model, X, Y)),
        ("mask", lambda: GeometricAttack(Affine(degrees=5), space=InputSpace(mask=MASK))),
        ("two numbers", lambda: Affine(degrees=5, space=InputSpace((LOW, HIGH)))),
        ("mask", lambda: corrupt(X, "noise", 1, space=SPACE)),
        ("mask", lambda: CorruptionAccuracy(space=SPACE)),
        ("mask", lambda: DiversityDecomposition(0.1, space=SPACE)),
        ("cannot have a value for each feature", lambda: DiversityDecomposition(np.array(EPS))),
        ("cannot have a value for each feature", lambda: CLEVER(EPS)),
    ],
)
def test_mistakes_are_named(message, mistake):
    with pytest.raises((ValueError, TypeError), match=message):
        mistake()


@pytest.mark.parametrize("load", [datasets.load_wine, datasets.load_breast_cancer, datasets.load_digits])
def test_raw_columns_are_not_taken_for_standardised_ones(load):
    table = load().data
    scaler = StandardScaler().fit(table)
    space = InputSpace((0, math.inf), scaler.mean_, scaler.scale_)
    with pytest.raises(ValueError, match=r"raw values.*no mean and std"):
        space.check(torch.tensor(table[:64]))
    standardised = torch.tensor(scaler.transform(table)).float()
    for column in standardised.T:  # not even the batch of a column's outliers
        space.check(standardised[column.topk(8).indices])


def test_checks_for_images_leave_tables_alone():
    torch.manual_seed(0)
    scaled, y, net = torch.rand(32, 3).round(decimals=0), torch.zeros(32, dtype=torch.long), nn.Linear(3, 2)
    FGSM(EPS, space=InputSpace(None, mean=[18.5, 0.3, 500.1], std=[81, 0.7, 4000]))(net, scaled, y)  # as MinMaxScaler
    AdversarialAccuracy(FGSM([0.25, 0.1, 0], space=InputSpace((0, 255))))(net, 200 * scaled, y)
    AdversarialAccuracy(FGSM(0.25, space=InputSpace((0, [255, 255, 255]))))(net, 200 * scaled, y)
    # A large identifier is no part of what rounding could take.
    AdversarialAccuracy(FGSM(0.01, space=InputSpace(None, mask=[1, 1, 0])))(net, scaled * torch.tensor([1, 1, 1e9]), y)
    # Standardising rounds a value on its bound by a share of the mean.
    space = InputSpace((0, math.inf), mean=[51234.567, 0.3, 7654.321], std=[31234.5, 0.7, 1234.5])
    space.check(((torch.zeros(1, 3).double() - torch.tensor(space.mean)) / torch.tensor(space.std)).float())


@pytest.mark.parametrize("step_size", [25, np.array(EPS) / 4])
def test_steps_and_warm_up_follow_each_radius(step_size):
    attack = PGD(EPS, 1, step_size, random_start=False, space=InputSpace((LOW, HIGH)))
    moves = torch.tensor([EPS] * 2) / 4
    torch.testing.assert_close(attack(model, X, Y) - X, moves)
    torch.testing.assert_close(attack.for_training(0, 0, strength=0.5)(model, X, Y) - X, moves / 2)
    torch.testing.assert_close(attack._replace(eps=2 * attack.eps)(model, X, Y) - X, 2 * moves)
    assert torch.equal(attack.for_training(0, 0, strength=0)(model, X, Y), X)


def test_the_noise_of_fast_training_follows_each_radius():
    x = X[1:] + 1e-3 * torch.arange(200).unsqueeze(1)
    moves = (NoisyFGSM(EPS, 2, SPACE)(model, x, Y[:1].expand(200)) - x) / torch.tensor(EPS)
    torch.testing.assert_close(moves.amax(dim=0), torch.tensor([3.0, 0, 3]), atol=0.15, rtol=0)
    torch.testing.assert_close(moves.amin(dim=0), torch.tensor([-1.0, 0, -1]), atol=0.15, rtol=0)


class Shift(Attack):
    def __init__(self, moves, eps=EPS):
        super().__init__(eps, space=SPACE)
        self.moves = torch.tensor(moves)

    def perturb(self, model, x, y):
        return x + self.moves


@pytest.mark.parametrize(
    ("message", "attack"),
    [
        ("moved a fixed entry by 0.1", Shift([0, 0.1, 0])),
        ("moved a fixed entry by 0.1", Shift([0, 0.1, 0], eps=None)),
        ("moved a fixed entry by 0.1", TorchAttack(lambda model, x, y: x + 0.1, eps=EPS, space=SPACE)),
        ("moved a feature by 3, past its own radius", Shift([3.0, 0, 50])),
        ("returned pixels", Shift([-3.0, 0, 0], eps=5)),
    ],
)
def test_other_code_is_held_to_each_feature(message, attack):
    with pytest.raises(ValueError, match=message):
        attack(model, X, Y)
