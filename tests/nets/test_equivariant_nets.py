"""The equivariant architectures: their layouts, their symmetry, and that they behave like any torch module."""

import copy
import pickle
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_robust import modules, nets
from lightning_robust.attacks import PGD
from lightning_robust.callbacks import LOTOS, AdvEOAP, SpectralClip
from lightning_robust.data import DigitsDataModule
from lightning_robust.modules import EnsembleClassifier, EquivariantCNN, GroupResNet, LOTOSEnsemble
from lightning_robust.symmetry import as_group
from tests.contracts.matrix import matrix
from tests.support import assert_same, largest_gap, make_trainer, trace_of, true_norm, weights

SMALL = {
    "parallel": partial(modules.ParallelGCNN, depth=4, width=2),
    "parallel with scales": partial(modules.ParallelGCNN, depth=4, width=2, scales=(0.5, 1, 2)),
    "cascaded": partial(modules.CascadedGCNN, depth=4, width=2, group="D4"),
    "weighted": partial(modules.WeightedParallelGCNN, depth=4, width=2),
    "equivariant": partial(EquivariantCNN, depth=4, width=1),
    "equivariant, D4": partial(EquivariantCNN, depth=10, width=1, group=as_group("D4")),
    "scale": partial(modules.ScaleEquivariantCNN, depth=4, width=2, scales=range(1, 3)),
    "scale and rotation": partial(modules.ScaleEquivariantCNN, depth=4, width=1, group="C4"),
    "resnet, first": partial(GroupResNet, width=4, equivariant="first"),
    "resnet": partial(GroupResNet, width=4),
}
every_module = pytest.mark.parametrize("name", SMALL)


def build(name, **settings):
    return SMALL[name](4, 2, mean=0.5, std=0.25, **settings)


def images(size=8, count=8):
    generator = torch.Generator().manual_seed(0)
    return torch.rand(count, 2, size, size, generator=generator), torch.arange(count) % 4


def fit(module, *callbacks, size=8, **settings):
    trainer = make_trainer(*callbacks, limit_val_batches=0, **settings)
    trainer.fit(module, DataLoader(TensorDataset(*images(size)), 4))
    return trainer


@pytest.mark.parametrize(
    ("net", "parameters"),
    [
        (nets.parallel_gcnn, 2_383_450),
        (partial(nets.parallel_gcnn, scales=(0.5, 1, 2)), 2_340_250),
        (nets.cascaded_gcnn, 4_700_506),
        (nets.weighted_parallel_gcnn, 4_541_996),
    ],
)
def test_hybrids_have_their_published_sizes(net, parameters):
    assert sum(parameter.numel() for parameter in net().parameters()) == parameters


def test_a_dihedral_resnet_has_the_channels_of_the_plain_one_and_an_eighth_of_its_kernels():
    def kernels(net):
        return [layer for layer in net.modules() if isinstance(layer, nn.Conv2d)]

    for depth, plain in ((18, nets.resnet18), (50, nets.resnet50)):
        with torch.device("meta"):
            pairs = list(zip(kernels(nets.group_resnet(depth=depth, group="D4")), kernels(plain()), strict=True))
        assert all(ours.out_channels == theirs.out_channels for ours, theirs in pairs)
        assert all(8 * ours.weight.numel() == theirs.weight.numel() for ours, theirs in pairs)


@every_module
@pytest.mark.parametrize("deep", [False, True])
def test_any_channels_and_any_size_that_the_depth_allows(name, deep):
    depth = {False: 18, True: 50}[deep] if "resnet" in name else {False: 4, True: 10}[deep]
    net = SMALL[name](7, 5, depth=depth).eval()
    smallest = {("parallel with scales", 10): 4, ("weighted", 10): 2, ("cascaded", 4): 4}.get((name, depth), 8)
    for shape in ((smallest, smallest), (9, 14)):
        assert net(torch.rand(1, 5, *shape)).shape == (1, 7)
    with pytest.raises(ValueError, match=f"at least {smallest}x{smallest} pixels, got 20x{smallest - 1}"):
        net(torch.rand(1, 5, 20, smallest - 1))
    with pytest.raises(ValueError, match="in_channels"):
        net(torch.rand(1, 3, 8, 8))


@matrix(group=(["C4", "D4"], []), size=([28, 32, 33], []), also=[("C4", 33), ("D4", 28)])
@pytest.mark.parametrize(
    "module",
    [
        partial(EquivariantCNN, depth=4, width=2),
        partial(EquivariantCNN, depth=10, width=1),
        partial(GroupResNet, depth=18, width=8),
        partial(GroupResNet, depth=50, width=4),
        partial(modules.ScaleEquivariantCNN, depth=4, width=1),
    ],
    ids=["cnn4", "cnn10", "resnet18", "resnet50", "scale4"],
)
def test_logits_are_invariant_after_training(module, group, size):
    module = module(4, 2, group=group, lr=0.01)
    fit(module, size=size)
    x = images(size, 4)[0]
    x[1, :, : size // 2] = 0
    torch.optim.swa_utils.update_bn([x], module)  # after two steps the running statistics would hide the input
    with torch.no_grad():
        logits = module.eval()(x)

        def change(moved):
            return ((module(moved) - logits).norm(dim=1) / logits.norm(dim=1)).max()

        assert max(change(x.rot90(rotations, (2, 3))) for rotations in (1, 2, 3)) < 1e-5
        assert change(x.flip(3)) < 1e-5 if group == "D4" else change(x.flip(3)) > 1e-4
        assert change(x.roll(3, 2)) > 1e-4


@pytest.mark.slow
@every_module
def test_copies_and_checkpoints_give_the_same_logits_from_any_mode(name):
    module, x = build(name), images()[0]
    trainer = fit(module)
    expected = module.eval()(x)
    for training in (True, False):
        module.train(training)
        trainer.save_checkpoint("run.ckpt")
        used = build(name).train(not training)
        with torch.inference_mode():
            used(x)  # would fill a cache of kernels, if there were one
        used.load_state_dict(torch.load("run.ckpt", weights_only=True)["state_dict"])
        loaded = type(module).load_from_checkpoint("run.ckpt", weights_only=True)
        for other in (loaded, used, copy.deepcopy(module.model), pickle.loads(pickle.dumps(module))):
            assert_same(other.eval()(x), expected)
        assert_same(copy.deepcopy(loaded).train()(x), copy.deepcopy(module.model).train()(x))


@pytest.mark.slow
@every_module
@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true"])
def test_training_in_bfloat16(name, precision):
    module = build(name, lr=0.02)
    before = {key: value.detach().clone() for key, value in module.named_parameters() if value.ndim > 1}
    fit(module, precision=precision)
    assert all(1e-2 < largest_gap({key: value}, weights(module)) < 1 for key, value in before.items())


@pytest.mark.slow
def test_every_module_trains_under_ddp_spawn_as_it_does_on_one_device():
    spawned = EnsembleClassifier([build(name) for name in SMALL], optimizer="sgd", lr=0.01)
    alone, before = copy.deepcopy(spawned), weights(spawned)
    data = DataLoader([images()] * 2, batch_size=None)  # the same batch on both ranks, for the batch norms
    make_trainer(devices=2, strategy="ddp_spawn", limit_val_batches=0).fit(spawned, data)
    make_trainer(max_steps=1, limit_val_batches=0).fit(alone, data)
    assert_same(weights(spawned), weights(alone), atol=1e-4)
    assert largest_gap(dict(spawned.named_parameters()), before) > 1e-2


@pytest.mark.slow
@every_module
def test_compiles_to_one_graph(name):
    torch.compiler.reset()
    module, x = build(name).double(), images()[0].double()
    twin = copy.deepcopy(module)
    for net in (torch.compile(module, fullgraph=True, backend="aot_eager"), twin):
        net(x).square().sum().backward()
    torch.testing.assert_close([p.grad for p in module.parameters()], [p.grad for p in twin.parameters()])


@pytest.mark.slow
def test_a_compiled_net_stays_invariant_at_new_sizes():
    torch.compiler.reset()
    net = torch.compile(build("scale and rotation").model, fullgraph=True, backend="eager")
    for x in (images(16)[0], images(17)[0]):
        assert_same(net(x.rot90(1, (2, 3))), net(x), atol=1e-5)


@every_module
def test_export_gives_plain_layers_and_the_same_logits(name):
    module, x = build(name, lr=0.02), images(9)[0]
    fit(module)
    before = trace_of(module)
    with torch.inference_mode(), torch.autocast("cpu"):
        exported = module.export()
    assert trace_of(module) == before
    weighted = {type(layer) for layer in exported.modules() if hasattr(layer, "weight")}
    assert weighted == {nn.Conv2d, nn.BatchNorm2d, nn.Linear}
    torch.testing.assert_close(exported(x), module.eval()(x))
    assert_same(module.model.export()(x), exported(x))


@every_module
def test_channels_last_gives_the_same_logits(name):
    module, x = build(name).eval(), images(9)[0]
    expected = module(x)
    module.to(memory_format=torch.channels_last)
    torch.testing.assert_close(module(x.contiguous(memory_format=torch.channels_last)), expected)


def test_a_frozen_net_is_exported_frozen():
    assert not any(weight.requires_grad for weight in build("resnet").requires_grad_(False).export().parameters())


@pytest.mark.slow
def test_an_exported_program_runs_without_our_classes():
    net, x = build("resnet").export(), images(9)[0]
    torch.export.save(torch.export.export(net, (x,)), "net.pt2")
    program = torch.export.load("net.pt2")
    assert {node.target.namespace for node in program.graph.nodes if node.op == "call_function"} == {"aten"}
    assert_same(program.module()(x), net(x))


@pytest.mark.slow
@every_module
def test_attacks_take_the_fast_path_and_leave_no_trace(name, caplog):
    module, (x, y) = build(name), images(32, 64)
    before = trace_of(module), [dict(vars(layer)) for layer in module.modules()]
    with caplog.at_level("DEBUG", "lightning_robust.attacks"):
        tuned, plain = (PGD(0.03, 1, early_stop=False, tuned=tuned)(module, x, y) for tuned in (True, False))
    assert "takes the fast path" in caplog.text
    assert (tuned != plain).float().mean() < 0.02
    assert (trace_of(module), [vars(layer) for layer in module.modules()]) == before


@pytest.mark.slow
def test_all_of_them_in_one_ensemble_with_lotos_and_adveoap():
    module, lotos = EnsembleClassifier([build(name) for name in SMALL]), LOTOS(mal=0.01, layers=0, clip_layers=0)
    trainer = fit(module, lotos, AdvEOAP(PGD(0.03, 1)), max_steps=1)
    assert sum(map(len, lotos.paired_layers)) == len(SMALL)
    assert 0 < trainer.callback_metrics["train/lotos/penalty"] < torch.inf


@pytest.mark.slow
@pytest.mark.parametrize("method", [partial(SpectralClip, 0.3), partial(LOTOS, 1.0, 0.1, max_norm=0.3)])
@pytest.mark.parametrize("group", ["C4", "D4"])
def test_clipping_limits_the_true_norm_of_group_convolutions_and_keeps_the_symmetry(group, method):
    module, x = EnsembleClassifier([build("equivariant", group=group).model for _ in range(2)], lr=0.02), images()[0]
    fit(module, method())
    for member in module.members:
        convs = [layer for layer in member.modules() if isinstance(layer, nets.GroupConv)]
        norms = [
            true_norm(conv, (conv.in_channels, size, size)) for conv, size in zip(convs, (8, 4, 2, 1), strict=True)
        ]
        assert 0.29 < max(norms) <= 1.01 * 0.3
        assert_same(member(x.rot90(1, (2, 3))), member(x), atol=1e-5)


def test_lotos_penalises_group_convolutions_as_it_does_their_exports():
    grouped = EnsembleClassifier([build("equivariant", group="C4").model[:] for _ in range(2)], lr=0)
    plain = EnsembleClassifier(grouped.export().train().members, lr=0)
    first, second = (
        fit(module, LOTOS(mal=0, max_norm=None, layers=0), max_steps=1).callback_metrics["train/lotos/penalty"].item()
        for module in (grouped, plain)
    )
    assert first == pytest.approx(second, rel=1e-3)


def test_named_ensembles_take_them_by_name():
    names = ["parallel4", "cascaded4", "weighted4", "equivariant4", "scale_equivariant4", "group_resnet18"]
    assert LOTOSEnsemble(4, 2, architecture=names)(images()[0]).shape == (8, 4)


@pytest.mark.slow
def test_an_invariant_cnn_learns_digits():
    data = DigitsDataModule(batch_size=32)
    module = EquivariantCNN(10, 1, depth=4, width=4, group="C4", lr=0.02, scheduler="cosine")
    trainer = make_trainer(max_epochs=4, limit_val_batches=0)
    trainer.fit(module, data)
    assert trainer.test(module, data, verbose=False)[0]["test/accuracy"] > 0.85


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: EquivariantCNN(depth=5), r"\[4, 10\]"),
        (lambda: EquivariantCNN(group=None), "use standard_cnn"),
        (lambda: GroupResNet(depth=20), r"\[18, 50\]"),
        (lambda: GroupResNet(equivariant="some"), "'all', 'first'"),
        (lambda: modules.CascadedGCNN(width=0), "width must be at least 1"),
        (lambda: modules.ParallelGCNN(scales=True), "list of factors"),
    ],
)
def test_bad_settings(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()
