"""What soften finds in real architectures, and whether its bounds hold."""

import copy
import math

import pytest
import scipy.stats
import timm
import torch
import torchvision
import transformers
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from lightning_robust import RobustnessWarning
from lightning_robust.symmetry import Group, Schedule, equivariance_errors, soften
from tests.support import assert_same, weights

VIT = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 32, "patch_size": 8}
SEGFORMER = {"num_encoder_blocks": 1, "depths": [1], "sr_ratios": [2], "hidden_sizes": [8], "patch_sizes": [7]}

# Each with its kernels larger than one pixel, and the extra tokens in its position table.
MODELS = {
    "torchvision ResNet": (torchvision.models.resnet18, 17, None),
    "timm ResNet": (lambda: timm.create_model("resnet10t"), 11, None),
    "HF ResNet": (lambda: transformers.ResNetModel(transformers.ResNetConfig(hidden_sizes=[8], depths=[2])), 3, None),
    "torchvision ViT": (lambda: torchvision.models.VisionTransformer(32, 8, 1, 2, 16, 16), 1, 1),
    "timm ViT": (lambda: timm.create_model("vit_tiny_patch16_224", depth=1, img_size=64), 1, 1),
    "timm DeiT": (lambda: timm.create_model("deit_tiny_distilled_patch16_224", depth=1, img_size=64), 1, 2),
    "timm DINOv2, registers": (lambda: timm.create_model("vit_small_patch14_reg4_dinov2", depth=1, img_size=56), 1, 0),
    "HF ViT": (lambda: transformers.ViTForImageClassification(transformers.ViTConfig(**VIT)), 1, 1),
    "HF DINOv2": (lambda: transformers.Dinov2Model(transformers.Dinov2Config(**VIT)), 1, 1),
    "HF DINOv2, registers": (
        lambda: transformers.Dinov2WithRegistersModel(transformers.Dinov2WithRegistersConfig(**VIT)),
        1,
        1,
    ),
    "HF SegFormer": (lambda: transformers.SegformerModel(transformers.SegformerConfig(**SEGFORMER)), 3, None),
}


def rotation_average(grids):
    return sum(grids.rot90(rotations, (-2, -1)) for rotations in range(4)) / 4


@pytest.mark.parametrize("name", MODELS)
def test_kernels_and_position_tables_are_found_and_nothing_else_changes(name):
    build, kernels, extra = MODELS[name]
    model = build()
    for parameter in model.parameters():
        parameter.data.normal_()
    expected = weights(model)
    report = soften(model, "C4", softness=0)
    kinds = [layer.kind for layer in report.layers.values()]
    assert (kinds.count("kernel"), kinds.count("position table")) == (kernels, extra is not None)
    for path, layer in report.layers.items():
        assert layer.bound < 1e-6
        if layer.kind == "kernel":
            expected[path] = rotation_average(expected[path])
        else:
            table = expected[path][0, extra:].T
            table.copy_(rotation_average(table.reshape(-1, 4, 4)).flatten(1))
    assert_same(weights(model), expected, atol=1e-6)


def test_a_resnet_becomes_invariant_only_where_its_strides_are_symmetric():
    model = torchvision.models.resnet18().eval()
    soften(model, "C4", softness=0)
    odd, even = (equivariance_errors(model, torch.rand(1, 3, n, n), "C4", "relative").max() for n in (33, 32))
    assert odd < 1e-5 < 1e-2 < even


def test_a_vision_transformer_becomes_invariant():
    model, x = MODELS["timm ViT"][0]().eval(), torch.rand(2, 3, 64, 64)
    assert equivariance_errors(model, x, "D4", "relative").min() > 1e-2
    soften(model, "D4", softness=0)
    assert equivariance_errors(model, x, "D4", "relative").max() < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("group", ["C4", "C18"])
def test_the_37x37_position_grid_of_dinov2(group):
    model = transformers.Dinov2Model(transformers.Dinov2Config(**VIT | {"image_size": 518, "patch_size": 14}))
    table = model.embeddings.position_embeddings
    before = table.detach().clone()
    (layer,) = soften(model, group, softness=0, targets="*.position_embeddings").layers.values()
    assert (layer.mapping, layer.bound < 1e-6) == ("S -> grid(37, 37)", True)
    assert_same(table[0, 0], before[0, 0])
    after, before = (t[0, 1:].T.reshape(-1, 37, 37) for t in (table, before))
    if group == "C4":
        assert_same(after, rotation_average(before), atol=1e-6)
    assert after.norm() > 0


def test_a_table_that_is_not_square_takes_flips_but_not_rotations():
    model = timm.create_model("vit_tiny_patch16_224", depth=1, img_size=(32, 48))
    assert "square" in soften(model, "C4", softness=0.5).skipped["pos_embed"]
    soften(model, "flip", softness=0)
    table = model.pos_embed[0, 1:].view(2, 3, -1)
    assert_same(table.flip(1), table, atol=1e-7)


def random_element(group, seed):
    """Made without this library."""
    if group.startswith(("C", "D")):
        angle = torch.tensor(2 * math.pi * seed / int(group[1:]), dtype=torch.float64)
        rotation = torch.stack([angle.cos(), -angle.sin(), angle.sin(), angle.cos()]).view(2, 2)
        return rotation * torch.tensor([-1 if group[0] == "D" and seed > 500 else 1, 1])
    family = scipy.stats.special_ortho_group if group.startswith("SO") else scipy.stats.ortho_group
    return torch.from_numpy(family.rvs(int(group[-2]), random_state=seed))


def on_features(g, rep):
    return {"S": torch.eye(1).double(), "V": g, "T2": torch.kron(g.contiguous(), g.contiguous())}[rep]


SETTINGS = st.one_of(
    st.fixed_dictionaries({"softness": st.floats(0, 1), "smooth": st.booleans()}),
    st.fixed_dictionaries({"cutoff": st.floats(0, 3), "smooth": st.booleans()}),
    st.fixed_dictionaries({"max_error": st.floats(0, 0.7)}),
)


@pytest.mark.filterwarnings("ignore:There is no equivariant", "ignore:.*too coarse for this max_error")
@given(
    group=st.sampled_from(["C3", "C4", "D4", "D6", "SO(2)", "O(2)", "SO(3)", "SO(4)", "O(5)"]),
    reps=st.tuples(*[st.sampled_from(["S", "V", "T2"])] * 2),
    channels=st.tuples(*[st.sampled_from([1, 2, 9])] * 2),
    setting=SETTINGS,
    dtype=st.sampled_from([torch.float64, torch.float32, torch.bfloat16]),
    seed=st.integers(0, 1000),
)
def test_eta_of_a_linear_layer_is_never_above_its_bound_or_max_error(group, reps, channels, setting, dtype, seed):
    torch.manual_seed(seed)
    g = random_element(group, seed)
    source, target = (torch.block_diag(*[on_features(g, rep)] * n) for rep, n in zip(reps, channels, strict=True))
    layer = nn.Linear(len(source), len(target), bias=False).to(dtype)
    (report,) = soften(layer, group, **setting, targets={"weight": reps}).layers.values()
    weight = layer.weight.detach().double()
    # The largest eta over all inputs is this operator norm.
    distance = torch.linalg.matrix_norm(weight @ source - target @ weight, 2)
    assert distance <= (report.bound + 1e-9) * weight.norm()
    assert report.bound <= max(setting.get("max_error", 2), 10 * torch.finfo(dtype).eps, 1e-12)


@given(
    group=st.sampled_from(["C4", "D4", "flips"]),
    size=st.sampled_from([3, 5]),
    setting=SETTINGS,
    seed=st.integers(0, 99),
)
def test_eta_of_a_convolution_is_never_above_its_bound(group, size, setting, seed):
    torch.manual_seed(seed)
    conv = nn.Conv2d(2, 3, size, padding="same").double()
    bound = soften(conv, group, **setting).layers["weight"].bound
    x, kernel = torch.randn(2, 2, 10, 10).double(), conv.weight.detach()
    assert equivariance_errors(conv, x, group, outputs="map").max() <= bound + 1e-12
    moved = {"C4": [kernel.rot90(n, (2, 3)) for n in range(4)], "flips": [kernel.flip(a) for a in ([2], [3], [2, 3])]}
    moved["D4"] = moved["C4"] + [rotated.flip(3) for rotated in moved["C4"]]
    assert bound == pytest.approx(
        max(float((other - kernel).norm() / kernel.norm()) for other in moved[group]), abs=1e-9
    )


@pytest.mark.filterwarnings("ignore:This setting leaves only the centre", "ignore:There is no equivariant")
@given(group=st.sampled_from(["SO(2)", "O(2)", "C8", "D12"]), size=st.sampled_from([2, 3, 4, 7, 14]), setting=SETTINGS)
def test_bounds_for_finer_rotations_are_marked_and_hold_for_90_degrees(group, size, setting):
    torch.manual_seed(size)
    conv = nn.Conv2d(2, 3, size).double()
    (layer,) = soften(conv, group, **setting).layers.values()
    distance = max((conv.weight.rot90(n, (2, 3)) - conv.weight).norm() for n in (1, 2))
    assert distance <= (layer.bound + 1e-9) * conv.weight.norm()
    assert layer.bound <= setting.get("max_error", math.inf) + 1e-9
    assert layer.caveat == "approximate for rotations between pixels"


def test_other_caveats_and_weights_that_cannot_be_equivariant():
    model = nn.Sequential(nn.Conv2d(1, 1, 4, padding="same"), nn.Conv2d(1, 1, 3, 2), nn.Conv2d(1, 1, 3))
    caveats = [layer.caveat for layer in soften(model, "C4", softness=0).layers.values()]
    assert caveats == ["the kernel alone, as its padding is uneven", "the kernel alone, without its stride", ""]
    with pytest.warns(RobustnessWarning, match="no equivariant linear map"):
        soften(nn.Linear(5, 25), "O(5)", max_error=0.5, targets={"*.weight": "V -> T2"})


def test_max_error_in_bfloat16_is_met_closely_or_gives_a_warning():
    assert 0.17 < soften(nn.Conv2d(4, 4, 7).bfloat16(), "SO(2)", max_error=0.2).layers["weight"].bound <= 0.2
    with pytest.warns(RobustnessWarning, match="too coarse"):
        soften(nn.Conv2d(4, 4, 16).bfloat16(), "SO(2)", max_error=0.001)


@pytest.mark.parametrize("group", ["C4", "D4", "SO(2)", "C12"])
def test_max_error_shrinks_only_the_other_part_and_only_once(group):
    conv = nn.Conv2d(30, 30, 3)
    strict, before = copy.deepcopy(conv), conv.weight.detach().clone()
    with pytest.warns(RobustnessWarning, match="centre pixel") if group == "C12" else torch.no_grad():
        soften(strict, group, softness=0)
    assert soften(conv, group, max_error=0.2).layers["weight"].bound == pytest.approx(0.2, rel=1e-4)
    rest, earlier = conv.weight - strict.weight, before - strict.weight
    assert_same(rest, earlier * rest.norm() / earlier.norm(), atol=1e-6)
    once = weights(conv)
    soften(conv, group, max_error=0.2)
    assert_same(weights(conv), once)


@pytest.mark.parametrize("max_error", [0, 0.2])
def test_a_weight_that_is_worked_on_in_bands(max_error):
    conv = nn.Conv2d(150, 301, 3)
    with torch.no_grad():
        conv.weight[-40:, :, 0, 0] += 0.1  # so that the bands have different errors
    before = conv.weight.detach().clone()
    bound = soften(conv, "C4", max_error=max_error).layers["weight"].bound
    after, exact = conv.weight.detach().double(), rotation_average(before).double()
    error = max((after.rot90(k, (2, 3)) - after).norm() / after.norm() for k in range(4))
    assert bound == pytest.approx(error.item(), abs=1e-9)
    assert bound == pytest.approx(max_error, abs=1e-5)
    share = (after - exact).norm() / (before - exact).norm()
    assert_same(after, exact + share * (before - exact), atol=1e-7)


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("channels", [2, 200])
def test_a_weight_that_is_not_finite_has_no_bound(channels, value):
    conv = nn.Conv2d(channels, channels, 3)
    with torch.no_grad():
        conv.weight[-1, -1, -1, -1] = value
    assert soften(conv, "C4", max_error=0.1).layers["weight"].bound == math.inf


@pytest.mark.parametrize("setting", [{"softness": 0}, {"max_error": 0}])
def test_linear_layers_and_their_biases_on_vectors_and_tensors(setting):
    model = nn.Sequential(nn.Linear(6, 18), nn.Linear(18, 8), nn.Linear(8, 5)).double()
    report = soften(model, "SO(3)", **setting, targets={"0": "V -> T2", "1": ("T2", "S+V")})
    assert list(report.layers) == ["0.weight", "0.bias", "1.weight", "1.bias"]
    assert min(model[0].weight.norm(), model[1].weight.norm()) > 0.1
    assert model[1].bias[::4].abs().min() > 1e-4
    assert equivariance_errors(model[:2], torch.randn(4, 6).double(), "SO(3)", "relative", outputs="S+V").max() < 1e-9


def test_attention_on_vector_features_and_shifts_on_signals():
    attention = nn.MultiheadAttention(8, 2, batch_first=True)
    attention.in_proj_bias.data.normal_()
    soften(attention, "SO(2)", softness=0, targets={"*": "V -> V"})
    x = torch.randn(3, 5, 8)
    assert equivariance_errors(lambda x: attention(x, x, x), x, "SO(2)", inputs="V", outputs="V").max() < 1e-6
    layer = nn.Linear(8, 8)
    soften(layer, "shifts(8)", softness=0, targets={"*": "V -> V"})
    assert_same(layer(x.roll(3, -1)), layer(x).roll(3, -1), atol=1e-6)


def convs():
    return nn.Sequential(nn.Conv2d(1, 2, 3), nn.Sequential(nn.Conv2d(2, 2, 5), nn.Conv2d(2, 2, 3)), nn.Conv2d(2, 2, 1))


def test_softness_by_layer_and_the_report():
    report = soften(convs(), "D4", softness={"1": Schedule(1, 0.5, 4), "1.1": 0})
    assert {path: layer.setting for path, layer in report.layers.items()} == {"1.0.weight": 0.5, "1.1.weight": 0}
    assert report.layers["1.1.weight"].bound < 1e-6 < 0.5 < report.layers["1.0.weight"].bound
    lines = str(report).splitlines()
    assert lines[0] == "Soft equivariance to D4: 2 projected, 2 skipped."
    assert "1.0.weight  kernel, grid(5, 5) -> S, softness 0.5, bound" in lines[1]
    assert "Skipped 0.weight: No key of softness matches it." in lines[4]
    assert "one layer, not the network" in lines[-1]


def test_a_tied_weight_is_filtered_once():
    first, second = nn.Conv2d(1, 1, 3), nn.Conv2d(1, 1, 3)
    second.weight, alone = first.weight, copy.deepcopy(first)
    for model in (nn.Sequential(first, second), alone):
        soften(model, "C4", softness=0.5)
    assert_same(second.weight, alone.weight)


@pytest.mark.parametrize("setting", [{"softness": 0}, {"softness": 0.05}, {"cutoff": 0.01}, {"max_error": 0.01}])
def test_a_kernel_that_keeps_only_its_centre_is_named(setting):
    model = convs()
    with pytest.warns(RobustnessWarning, match=r"only the centre pixel of \['0.weight'"):
        soften(model, "C8", **setting)
    assert model[0].weight[..., 1, 1].norm() > 0.99 * model[0].weight.norm()
    soften(convs(), "C8", softness=0.8)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "exactly one of softness, cutoff and max_error"),
        ({"softness": 0.5, "max_error": 0.1}, "exactly one"),
        ({"softness": 2}, "at most 1"),
        ({"softness": {"*": 0, "stem": 0.5}}, "'stem', which matches no layer.*0.weight"),
        ({"softness": 0, "targets": ["0", "head"]}, r"\['head'\], which match no layer"),
        ({"softness": 0, "targets": {"0": "V -> V"}}, "match no layer that they could apply to"),
        ({"softness": 0, "targets": "3"}, r'Found no kernel.*"V -> V"'),
        ({"softness": 0, "targets": {"0": "auto", "3": "V -> V"}}, "maps 4 features to 3.*multiples of 2"),
        ({"softness": 0, "targets": {"3": "V"}}, 'like "T2 -> S"'),
        ({"softness": 0, "group": "SO(3)"}, "grids with 3 axes"),
        ({"max_error": 0.1, "group": Group([[[0, 1], [1, 0]]])}, "needs a bound"),
    ],
)
def test_bad_settings_change_nothing(settings, message):
    model = nn.Sequential(*convs(), nn.Linear(4, 3))
    before = weights(model)
    with pytest.raises(ValueError, match=message):
        soften(model, **{"group": "C4", **settings})
    assert_same(weights(model), before)


def kept_by(group, size, **setting):
    """The filter on one kernel, as a matrix."""
    conv = nn.Conv2d(1, size**2, size)
    conv.weight.data = torch.eye(size**2).view_as(conv.weight)
    soften(conv, group, **setting)
    return conv.weight.detach().flatten(1)


def test_on_3x3_kernels_strict_so2_asks_no_more_than_quarter_turns():
    turns = [torch.eye(9).view(9, 3, 3).rot90(count, (1, 2)).flatten(1) for count in range(4)]
    torch.testing.assert_close(kept_by("SO(2)", 3, softness=0), sum(turns) / 4)
