"""The LOTOS penalty against known answers, and the callback in a Trainer."""

import json
import logging

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from lightning_robust import Ensemble, RobustnessWarning
from lightning_robust.callbacks import LOTOS
from lightning_robust.ensembles import lotos_penalty
from lightning_robust.modules import Classifier, EnsembleClassifier
from lightning_robust.spectral import LayerOperator, estimate_singular
from tests.support import (
    ROOT,
    Plain,
    assert_same,
    dense_matrix,
    fitted,
    loader,
    make_trainer,
    small_cnn,
    true_norm,
    weights,
)

CASES = json.loads((ROOT / "tests/vectors/lotos.json").read_text())["lotos_penalty"]


def doubles(values):
    return torch.tensor(values, dtype=torch.float64)


@pytest.mark.parametrize("case", CASES)
def test_known_answers(case):
    inputs, settings = case["inputs"], case["parameters"]
    layers, vectors = [], []
    for kernels, given in zip(
        zip(*inputs["weights"], strict=True), zip(*inputs["right_singular_vectors"], strict=True), strict=True
    ):
        layers.append([])
        vectors.append([doubles(member) for member in given])
        for kernel in map(doubles, kernels):
            options = {key: settings[key] for key in ("stride", "padding", "padding_mode")}
            conv = nn.Conv2d(kernel.shape[1], len(kernel), 3, **options).double()
            conv.weight.data = kernel
            layers[-1].append(LayerOperator(conv, vectors[-1][0].shape[1:]))
    for vector_weights in (settings["w"], None):
        penalty = settings["lam"] * lotos_penalty(layers, vectors, settings["mal"], vector_weights=vector_weights)
        assert penalty.item() == pytest.approx(case["outputs"]["penalty"], abs=1e-10)


@pytest.mark.parametrize(("reduction", "divisor"), [("sum", 1), ("mean", 6)])
def test_value_and_gradient_match_a_loop_over_pairs(reduction, divisor):
    convs = [nn.Conv2d(2, channels, size).double() for channels, size in ((3, 3), (5, 2), (4, 1))]
    operators = [LayerOperator(conv, (2, 5, 5)) for conv in convs]
    vectors = [estimate_singular(operator, 2).vectors.requires_grad_() for operator in operators]
    expected = sum(
        weight * ((conv(vector) - conv(0 * vector)).norm() - 0.4).relu()
        for a, conv in enumerate(convs)
        for b in {0, 1, 2} - {a}
        for weight, vector in zip((0.25, 0.75), vectors[b], strict=True)
    )
    penalty = divisor * lotos_penalty([operators], [vectors], 0.4, vector_weights=[1, 3], reduction=reduction)
    kernels = [conv.weight for conv in convs]
    assert expected > 0.1
    assert_same(penalty, expected, atol=1e-12)
    penalty.backward()
    assert_same([kernel.grad for kernel in kernels], list(torch.autograd.grad(expected, kernels)), atol=1e-12)
    assert all(tensor.grad is None for tensor in (*vectors, *(conv.bias for conv in convs)))


def test_a_layer_of_zeros_has_a_finite_gradient():
    operators = [LayerOperator(nn.Linear(4, 4)) for _ in range(2)]
    nn.init.zeros_(operators[0].layer.weight)
    lotos_penalty([operators], [[estimate_singular(operator).vectors for operator in operators]], 0).backward()
    assert operators[0].layer.weight.grad.isfinite().all()


def gain_on_top_vector(net, other):
    top = torch.linalg.svd(dense_matrix(other[0], (1, 4, 4))).U[:, 0]
    return (top @ dense_matrix(net[0], (1, 4, 4))).norm().item()


def test_training_lowers_each_members_gain_on_the_others_top_vector():
    gains = {}
    for weight in (0, 1):
        module, trainer = Plain(), make_trainer(LOTOS(weight, mal=0.2, max_norm=1, every_n_steps=5), max_epochs=6)
        trainer.fit(module, loader())
        gains[weight] = gain_on_top_vector(*module.nets) + gain_on_top_vector(*module.nets[::-1])
        logged = trainer.callback_metrics
        assert logged["train/lotos/loss"] == weight * logged["train/lotos/penalty"]
        assert 0.3 < logged["train/lotos/norm_estimate/mean"] <= logged["train/lotos/norm_estimate/max"] <= 1.001
    assert gains[1] < 0.6 * gains[0]


def test_the_logged_penalty_is_that_of_a_dense_svd():
    module, trainer = Plain(), make_trainer(LOTOS(mal=0.1), max_steps=1)
    expected = gain_on_top_vector(*module.nets) + gain_on_top_vector(*module.nets[::-1]) - 0.2
    trainer.fit(module, loader())
    assert trainer.callback_metrics["train/lotos/penalty"].item() == pytest.approx(expected, rel=1e-3)


@pytest.mark.slow
def test_a_new_member_joins_frozen_ones():
    gains = []
    for weight in (0, 1):
        torch.manual_seed(0)
        old, new = [fitted(small_cnn()).requires_grad_(False).eval() for _ in range(2)], small_cnn()
        before = [weights(net) for net in old]
        with pytest.warns(match="eval mode"):
            make_trainer(LOTOS(weight, mal=0.1, max_norm=1), max_epochs=5).fit(
                EnsembleClassifier([*old, new], lr=0.02), loader()
            )
        assert_same([weights(net) for net in old], before)
        assert true_norm(new[0], (1, 4, 4)) <= 1.01 < true_norm(old[0][0], (1, 4, 4))
        gains.append(sum(gain_on_top_vector(new, net) for net in old))
    assert gains[1] < 0.6 * gains[0]


def convnet(*channels):
    convs = [nn.Conv2d(a, b, 3, padding=1) for a, b in zip((1, *channels), channels, strict=False)]
    return nn.Sequential(*convs, nn.Flatten(), nn.Linear(16 * (1, *channels)[-1], 4))


def test_different_architectures_are_paired_by_input_shape_and_reported(caplog):
    module, lotos = EnsembleClassifier([convnet(3, 3, 5), convnet(3, 2), convnet(2, 7)]), LOTOS()
    logger = logging.getLogger("lightning.pytorch.utilities.rank_zero")
    logger.addHandler(caplog.handler)
    try:
        with caplog.at_level(logging.INFO, logger.name):
            make_trainer(lotos).fit(module, loader(8))
    finally:
        logger.removeHandler(caplog.handler)

    def short(names):
        return [name.removeprefix("model.members.") for name in names]

    assert [short(names) for names in lotos.paired_layers] == [["0.0", "1.0", "2.0"], ["0.1", "1.1"]]
    assert short(lotos.unpaired_layers) == ["0.2", "2.1"]
    assert "model.members.0.1, model.members.1.1\n  Without a partner: model.members.0.2" in caplog.text


@pytest.mark.parametrize(
    ("layers", "expected"), [(0, ["0"]), ("1", ["1"]), (["Linear", "0"], ["0", "3"]), ("*.members.*.1", ["1"])]
)
def test_a_choice_of_layers(layers, expected):
    lotos = LOTOS(layers=layers, k=3, vector_weights=[1, 0, 2], max_norm=None)
    make_trainer(lotos).fit(EnsembleClassifier([convnet(3, 2), convnet(3, 2)]), loader(8))
    assert [names[0].split(".")[-1] for names in lotos.paired_layers] == expected
    assert len(lotos.norm_estimates) == 2 * len(expected)


def test_a_shared_layer_is_not_pushed_away_from_itself():
    first, second, lotos = convnet(3, 2), convnet(3, 2), LOTOS()
    second[0] = first[0]
    make_trainer(lotos).fit(EnsembleClassifier([first, second]), loader(8))
    assert lotos.paired_layers == [("model.members.0.1", "model.members.1.1")]


def test_members_behind_a_forward_that_resizes():
    class Crops(Plain):
        def forward(self, x):
            return super().forward(x[..., :4, :4])

    lotos = LOTOS()
    make_trainer(lotos).fit(Crops(), torch.utils.data.DataLoader([(torch.rand(1, 6, 6), 0)] * 4, 4))
    assert lotos.state_dict()["estimates"]["nets.1.0+nets.1.1"][1].shape == (1, 1, 4, 4)


def test_layer_calls_grow_linearly_with_the_members():
    class Counts(TorchFunctionMode):
        calls = 0

        def __torch_function__(self, func, types, args=(), kwargs=None):
            self.calls += func is torch.conv2d
            return func(*args, **(kwargs or {}))

    def calls(members, steps):
        with Counts() as counter:
            module = EnsembleClassifier([convnet(2, 2) for _ in range(members)])
            make_trainer(LOTOS(max_norm=None)).fit(module, loader(8 * steps))
        return counter.calls

    # For each of two layers: the model's own pass, the penalty, and one power iteration.
    assert [calls(members, 2) - calls(members, 1) for members in (3, 6, 24)] == [3 * 6, 6 * 6, 24 * 6]


@pytest.mark.parametrize(
    ("members", "settings", "message"),
    [
        (lambda: [small_cnn()], {}, "one member.*SpectralClip"),
        (lambda: [convnet(2, 2), convnet(3, 3)], {"layers": 1}, "same input shape"),
        (lambda: [convnet(2), convnet(2)], {"k": 17}, "k=17 exceeds the 16 values in the input of 'model.members.0.0'"),
        (lambda: [convnet(2), convnet(2)], {"clip_layers": "head"}, "clip_layers= has 'head'"),
        (lambda: [convnet(2), convnet(2)], {"vector_weights": [1, 1]}, "needs k=1 numbers"),
        (lambda: [convnet(2), convnet(2)], {"max_norm": None, "push_up": True}, "need clipping"),
        (lambda: [convnet(2).requires_grad_(False), convnet(2).requires_grad_(False)], {}, "are frozen"),
    ],
)
def test_clear_errors(members, settings, message):
    with pytest.raises(ValueError, match=message):
        make_trainer(LOTOS(**settings)).fit(EnsembleClassifier(members()), loader())


def test_settings_that_do_nothing_warn():
    with pytest.warns(RobustnessWarning, match="not below max_norm"):
        LOTOS(mal=0.8, max_norm=0.5)
    stem = nn.Sequential(nn.Conv2d(1, 1, 1), Ensemble([convnet(2), convnet(2)]))
    with pytest.warns(RobustnessWarning, match=r"not \['model.0'\] before them"):
        make_trainer(LOTOS()).fit(Classifier(stem), loader(8))
    with pytest.warns(RobustnessWarning, match=r"no layer to pair in the members \[2\]"):
        make_trainer(LOTOS()).fit(EnsembleClassifier([convnet(2), convnet(2), convnet()]), loader(8))
