"""CanonicalizedClassifier: its invariance, its loss, and its place beside the rest of the library."""

import copy
from contextlib import closing
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from lightning_robust.attacks import PGD
from lightning_robust.audit import Report, audit
from lightning_robust.audit._settings import OPTIONAL_SECTIONS
from lightning_robust.callbacks import AdversarialTraining, RobustnessMonitor
from lightning_robust.cli import main
from lightning_robust.metrics import AdversarialAccuracy
from lightning_robust.modules import CanonicalizedClassifier, Classifier
from lightning_robust.nets import GroupAverage
from lightning_robust.symmetry import Group, as_group
from tests.contracts.defaults.ordinary import digits, strided_cnn
from tests.contracts.rank_pair import RankPair
from tests.nets.image_models import FOREIGN, MOVES, any_size_cnn, each_turned
from tests.support import Function, assert_same, loader, make_trainer, samples, small_cnn, weights

pytestmark = pytest.mark.filterwarnings("ignore:You defined a `validation_step`")


@pytest.mark.parametrize(("group", "size"), [(group, 5 + index % 2) for index, group in enumerate(MOVES)])
def test_it_is_invariant_bit_for_bit(group, size):
    module, x = CanonicalizedClassifier(any_size_cnn(), group).eval(), torch.rand(4, 2, size, size)
    x[1], x[2], x[3] = 0.5, x[2] + x[2].flip(2), x[3] + x[3].flip(1, 2)  # their scores tie
    expected = module(x)
    assert all(torch.equal(module(move(x)), expected) for move in MOVES[group])


def test_images_that_are_not_square_take_flips_but_no_quarter_turns():
    module, x = CanonicalizedClassifier(any_size_cnn(), "flips").eval(), torch.rand(3, 2, 4, 7)
    assert torch.equal(module(x.flip(2)), module(x))
    with pytest.raises(ValueError, match=r"4x7 images.*Pad or crop"):
        CanonicalizedClassifier(any_size_cnn(), "C4")(x)


def test_different_copies_with_one_score_are_averaged():
    module, x = CanonicalizedClassifier(any_size_cnn(), "C4").eval(), torch.rand(3, 2, 5, 5)
    nn.init.zeros_(module.model.scorer.head.weight)
    torch.testing.assert_close(module(x), module.model.net(sum(x.rot90(turns, (2, 3)) for turns in range(4)) / 4))
    assert torch.equal(module(each_turned(x)), module(x))


def test_it_stays_exact_in_training_and_in_bfloat16():
    module, x = CanonicalizedClassifier(any_size_cnn(3).append(nn.Dropout()), "D4"), torch.rand(16, 3, 6, 6)

    def with_same_dropout(x):
        torch.manual_seed(0)
        return module(x)

    assert torch.equal(with_same_dropout(each_turned(x)), with_same_dropout(x))
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(with_same_dropout(each_turned(x)), with_same_dropout(x))
    module.bfloat16()
    assert torch.equal(with_same_dropout(each_turned(x).bfloat16()), with_same_dropout(x.bfloat16()))


def test_a_step_is_the_one_written_out():
    module = CanonicalizedClassifier(small_cnn(), "C4", prior_weight=20, optimizer="sgd", lr=1.0)
    twin, (x, y), trainer = copy.deepcopy(module.model), samples(8), make_trainer()
    trainer.fit(module, DataLoader([(x, y)], batch_size=None))
    copies = torch.stack([x.rot90(turns, (2, 3)) for turns in range(4)], dim=1)
    scores = twin.scorer(copies.flatten(0, 1)).view(8, 4)
    choice = nn.functional.one_hot(scores.argmax(dim=1), 4) + scores.softmax(dim=1) - scores.softmax(dim=1).detach()
    loss = nn.functional.cross_entropy(twin.net(torch.einsum("bg,bgchw->bchw", choice, copies)), y)
    prior = nn.functional.cross_entropy(scores, torch.zeros_like(y))
    (loss + 20 * prior).backward()
    for (name, before), after in zip(twin.named_parameters(), module.parameters(), strict=True):
        assert_same(after, before - before.grad / (20 if name.startswith("scorer") else 1), atol=1e-5)
    logged = [trainer.callback_metrics[f"train/{name}"] for name in ("loss", "prior_loss", "identity_share")]
    assert_same(logged, [loss, prior, (scores.argmax(dim=1) == 0).float().mean()], atol=1e-5)


@pytest.mark.parametrize("squash", [nn.Softmax(dim=1), nn.Sigmoid()])
def test_probabilities_become_logits(squash):
    module, x = CanonicalizedClassifier(small_cnn(), "C4").eval(), samples(4)[0]
    squashed = CanonicalizedClassifier(nn.Sequential(module.model.net, squash), "C4").eval()
    squashed.model.scorer = module.model.scorer
    torch.testing.assert_close(squashed(x).log_softmax(dim=1), module(x).log_softmax(dim=1))


def accuracy_on_digits(module, turns):
    (x, y), (held_out, labels) = digits()
    batches = DataLoader(list(zip(x.split(32), y.split(32), strict=True)), batch_size=None)
    make_trainer(max_epochs=2).fit(module, batches)
    return (module.eval()(held_out.rot90(turns, (2, 3))).argmax(dim=1) == labels).float().mean()


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_after_two_epochs_turned_digits_cost_it_less_than_five_points(seed):
    torch.manual_seed(seed)
    plain, net = Classifier(strided_cnn(), lr=0.01), strided_cnn()
    net.load_state_dict(plain.model.state_dict())
    upright = accuracy_on_digits(plain, 0)
    turned = accuracy_on_digits(CanonicalizedClassifier(net, "C4", lr=0.01), 1)
    assert upright > 0.85
    assert turned > upright - 0.05


def test_a_checkpoint_keeps_its_settings(tmp_path):
    module, trainer = (
        CanonicalizedClassifier(small_cnn(), as_group("D4"), prior_weight=3, mean=0.4, std=2),
        make_trainer(),
    )
    trainer.fit(module, loader(8))
    trainer.save_checkpoint(path := tmp_path / "saved.ckpt")
    loaded = CanonicalizedClassifier.load_from_checkpoint(path, model=small_cnn(), weights_only=True).eval()
    assert (loaded.prior_weight, loaded.model.group.name) == (3, "D4")
    assert torch.equal(loaded(samples(4)[0]), module.eval()(samples(4)[0]))
    assert torch.equal(module.export()(samples(4)[0]), module(samples(4)[0]))
    diagonal = Group(finite_generators=[[[0, 1], [1, 0]]], name="C4")
    assert "group" not in CanonicalizedClassifier(small_cnn(), diagonal).hparams


def test_bad_settings_are_refused():
    with pytest.raises(ValueError, match="prior_weight"):
        CanonicalizedClassifier(small_cnn(), "C4", prior_weight=-1)
    with pytest.raises(TypeError, match=r"must be an nn\.Module"):
        CanonicalizedClassifier(lambda x: x, "C4")


WRAPPERS = {
    "canonicalised": lambda net, **settings: CanonicalizedClassifier(net, "C4", **settings),
    "averaged": lambda net, **settings: Classifier(GroupAverage(net, "C4"), **settings),
}


@pytest.mark.slow
@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
@pytest.mark.filterwarnings("ignore:Predictions have collapsed")
def test_adversarial_training_gives_the_weights_of_attacking_each_batch_first(wrap):
    attack, module = PGD(0.1, steps=2), wrap(small_cnn(), optimizer="sgd", lr=0.05)
    twin = copy.deepcopy(module)
    own_step = twin.training_step

    def attacked(batch, index):
        return attack.for_training(0, index)(twin, *batch), batch[1]

    twin.training_step = lambda batch, batch_idx: own_step(attacked(batch, batch_idx), batch_idx)
    make_trainer(AdversarialTraining(attack)).fit(module, loader(24))
    make_trainer().fit(twin, loader(24))
    assert_same(weights(module), weights(twin), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_compiled_it_has_the_same_outputs_and_gradients(wrap):
    module, x = wrap(small_cnn()), samples(4)[0]
    found, expected = (
        [z := model(x), *torch.autograd.grad(z.square().sum(), list(module.parameters()))]
        for model in (torch.compile(module, backend="aot_eager"), module)
    )
    assert_same(found, expected, atol=1e-5)


def trained_under_ddp():
    found = {}
    for name, wrap in WRAPPERS.items():
        torch.manual_seed(0)
        module, monitor = wrap(small_cnn()), RobustnessMonitor({"pgd": AdversarialAccuracy(PGD(0.01, steps=1))})
        before = copy.deepcopy(list(module.parameters()))
        settings = {"devices": 2, "strategy": "ddp", "precision": "bf16-mixed", "num_sanity_val_steps": 0}
        trainer = make_trainer(AdversarialTraining(PGD(0.05, steps=1)), monitor, **settings)
        trainer.fit(module, loader(48), loader(3))
        assert not any(map(torch.equal, before, module.parameters()))
        logged = {key: value for key, value in trainer.callback_metrics.items() if key.startswith("val")}
        found[name] = [parameter.detach() for parameter in module.parameters()], logged
    return found


@pytest.mark.slow
def test_two_ranks_train_every_parameter_and_agree(tmp_path):
    with closing(RankPair(tmp_path)) as ranks:
        first, second = ranks(trained_under_ddp)
    assert_same(first, second)


@pytest.mark.slow
@pytest.mark.parametrize("name", FOREIGN)
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_timm_and_hugging_face_models_train_and_are_monitored(name, precision):
    module, x = CanonicalizedClassifier(FOREIGN[name](), "C4", mean=0.5, std=0.2), torch.rand(4, 3, 16, 16)
    batches = DataLoader([(x, torch.arange(4))], batch_size=None)
    monitor = RobustnessMonitor({"pgd": AdversarialAccuracy(PGD(0.01, steps=1))})
    trainer = make_trainer(monitor, precision=precision, num_sanity_val_steps=0)
    trainer.fit(module, batches, batches)
    logged = trainer.callback_metrics
    assert 0 <= logged["val/identity_share"] <= 1
    assert next(value for key, value in logged.items() if key.endswith("pgd")) <= logged["val/accuracy"]
    assert torch.equal(module.eval()(each_turned(x)), module(x))


@pytest.mark.slow
@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_an_audit_agrees_with_the_metric(wrap):
    module, (x, y) = wrap(Function(small_cnn(), lambda net, x: (net(x),)), lr=0.01), samples(8, seed=1)
    make_trainer(max_epochs=4).fit(module, loader())
    report = audit(module, [(x, y)], 0.05, skip=OPTIONAL_SECTIONS, progress=False)
    assert 0 < report.robust_accuracy == AdversarialAccuracy(eps=0.05)(module, x, y) < 1


def net_for_the_command_line() -> nn.Module:
    return any_size_cnn(1)


CONFIGS = {
    "canonicalised": f"""
        class_path: CanonicalizedClassifier
        init_args: {{model: {__name__}.net_for_the_command_line, group: D4, prior_weight: 10, lr: 0.01}}""",
    "averaged": f"""
        class_path: Classifier
        init_args:
          model:
            class_path: lightning_robust.nets.GroupAverage
            init_args: {{model: {__name__}.net_for_the_command_line, group: D4}}""",
}


@pytest.mark.slow
@pytest.mark.parametrize("model", CONFIGS.values(), ids=CONFIGS)
@pytest.mark.filterwarnings("ignore::lightning_robust.RobustnessWarning")
def test_the_command_line_trains_and_audits_it(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    trainer = "{max_steps: 2, accelerator: cpu, enable_progress_bar: false}"
    Path("run.yaml").write_text(f"model:{model}\ndata: tests.cli.test_cli.Patterns\ntrainer: {trainer}\n")
    assert main(["fit", "--config=run.yaml"]) == 0
    (checkpoint,), (config,) = (list(Path().glob(f"**/{name}")) for name in ("*.ckpt", "config.yaml"))
    brief = [
        "--eps=0.01",
        "--max-samples=4",
        f"--skip={list(OPTIONAL_SECTIONS)}",
        "--progress=false",
        "--accelerator=cpu",
    ]
    assert main(["audit", str(checkpoint), f"--config={config}", *brief]) == 0
    assert len(Report.load("audit").to_dict()["samples"]) == 4
