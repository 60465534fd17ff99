"""What a user's subclass of TrainingCallback gets for free."""

import re

import pytest
import pytorch_lightning
import torch
from lightning.pytorch import Callback, LightningModule
from torch import nn
from torch.utils.data import DataLoader

from lightning_robust.attacks import FGSM
from lightning_robust.callbacks import LOTOS, AdversarialTraining, SoftEquivariance, TrainingCallback
from tests.callbacks.own_callbacks import CASES, Attacked, Pairing, Shrink, Uphill
from tests.callbacks.test_training_mechanisms import BareBackward, TwoBackwards, TwoOptimizers
from tests.contracts.rows import module_class
from tests.contracts.test_drop_in import Manual, ReturnsDict, SkipsSomeBatches, WithLBFGS, scaler
from tests.support import (
    Plain,
    Steps,
    assert_same,
    largest_gap,
    loader,
    make_trainer,
    run_on_two_ranks,
    samples,
    weights,
)

pytestmark = pytest.mark.filterwarnings("ignore:Predictions have collapsed", "ignore:eps is close to the rounding step")

# Mixins, and the Trainer's settings.
SETUPS = {
    "plain": ((), dict),
    "accumulation": ((ReturnsDict,), lambda: {"accumulate_grad_batches": 3, "gradient_clip_val": 0.5}),
    "bf16": ((), lambda: {"precision": "bf16-mixed"}),
    "scaler": ((), scaler()),
    "manual": ((Manual,), dict),
    "skipped batches": ((SkipsSomeBatches,), dict),
}


def train(*callbacks, mixins=(), checkpoint=None, **settings):
    module, trainer = module_class(*mixins, Plain)(), make_trainer(*callbacks, **settings)
    trainer.fit(module, loader(40), ckpt_path=checkpoint)
    return weights(module), trainer


def build(case):
    return [kind() for kind in CASES[case][0]]


def with_hook(name, hook):
    return type("Own", (TrainingCallback,), {name: lambda self, step: hook(step)})()


@pytest.mark.parametrize(
    ("case", "setup"), [*((case, "accumulation") for case in CASES if case != "all"), *(("all", s) for s in SETUPS)]
)
def test_same_weights_as_by_hand(case, setup):
    mixins, settings = SETUPS[setup]
    expected, _ = train(mixins=(*mixins, CASES[case][1]), **settings())
    assert_same(train(*build(case), mixins=mixins, **settings())[0], expected)
    without, _ = train(mixins=mixins, **settings())
    assert largest_gap({name: value for name, value in expected.items() if "weight" in name}, without) > 1e-4


def test_weights_are_perturbed_anew_for_each_evaluation_of_lbfgs():
    lbfgs = type("LBFGS", (), {"configure_optimizers": WithLBFGS.configure_optimizers})
    expected, _ = train(mixins=(lbfgs, CASES["perturb_weights"][1]), limit_train_batches=2)
    assert_same(train(Uphill(), mixins=(lbfgs,), limit_train_batches=2)[0], expected)


@pytest.mark.slow
def test_on_two_ranks(tmp_path):
    def parameters(state):
        return {name: state[name] for name, _ in Plain().named_parameters()}

    first, second = run_on_two_ranks("tests.callbacks.own_callbacks", tmp_path)
    for results in (first, second):
        assert_same(results["callbacks"], results["by hand"])
        assert_same(parameters(results["unlabelled", "fsdp2"]), parameters(results["unlabelled", "ddp"]), atol=1e-6)
        assert re.match(r'Uphill cannot run under FSDP2: .* Use strategy="ddp"', results["fsdp2"])
    assert_same(parameters(first["callbacks"]), parameters(second["callbacks"]))


def test_with_pytorch_lightning():
    module = module_class(Steps, pytorch_lightning.LightningModule)()
    make_trainer(*build("all"), package=pytorch_lightning).fit(module, loader(40))
    assert_same(weights(module), train(*build("all"))[0])


def test_combines_with_the_librarys_callbacks_in_any_order():
    def callbacks():
        ours = AdversarialTraining(FGSM(0.1)), LOTOS(mal=0.1), SoftEquivariance("C4", softness=0.2)
        return [Uphill(), *ours, Pairing(), Shrink()]

    assert_same(train(*callbacks())[0], train(*reversed(callbacks()))[0])


class Forgetful(TrainingCallback):
    """It has state of its own, and never calls super()."""

    def __init__(self):
        self.batches = 0

    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        self.batches += 1

    def do_nothing(self, *args, **kwargs):
        pass

    setup = on_train_start = on_after_backward = on_train_batch_end = on_train_epoch_end = on_train_end = do_nothing

    def state_dict(self):
        return {"batches": self.batches}

    def load_state_dict(self, state_dict):
        self.batches = state_dict["batches"]

    perturb_weights = Uphill.perturb_weights

    def loss_term(self, step):
        return 0.01 * (self.batches + self.optimizer_steps) * step.model(step.x).square().mean()


def test_a_subclass_need_not_call_super():
    class Careful(Uphill):
        def loss_term(self, step):
            return 0.01 * (2 * step.batch_idx + 1) * step.model(step.x).square().mean()

    result, trainer = train(Forgetful())
    assert_same(result, train(Careful())[0])
    assert "training_step" not in vars(trainer.lightning_module)
    assert not trainer.optimizers[0]._optimizer_step_post_hooks


def test_a_subclass_that_calls_super_counts_each_step_once():
    class Polite(Shrink):
        def on_train_start(self, *args):
            super().on_train_start(*args)

        def on_train_batch_end(self, *args):
            super().on_train_batch_end(*args)

        def state_dict(self):
            return super().state_dict() | {"own": 1}

    assert_same(train(polite := Polite())[0], train(Shrink())[0])
    assert polite.state_dict() == {"version": 1, "optimizer_steps": 5, "own": 1}


def test_a_resumed_run_ends_like_an_unbroken_one():
    def run(epochs, checkpoint=None):
        return train(*build("all"), Forgetful(), max_epochs=epochs, checkpoint=checkpoint, accumulate_grad_batches=2)

    run(1)[1].save_checkpoint("stopped.ckpt")
    saved = torch.load("stopped.ckpt", weights_only=True)["callbacks"]
    assert saved["Forgetful"] == {"version": 1, "optimizer_steps": 3, "batches": 5}
    assert_same(run(2, "stopped.ckpt")[0], run(2)[0])


class Teacher(TrainingCallback):
    """Saves a module's state as it is, and draws random numbers in two hooks."""

    def __init__(self):
        self.net = nn.Linear(1, 1)

    def change_batch(self, step):
        self.net.bias.data = torch.full((1,), 0.01 * self.optimizer_steps)
        return step.with_inputs(step.x + torch.randn_like(step.x) / 4)

    def after_optimizer_step(self, pl_module, optimizer):
        pl_module.nets[0][0].bias.add_(torch.randn(4) / 100)

    def state_dict(self):
        return self.net.state_dict()

    def load_state_dict(self, state_dict):
        super().load_state_dict(state_dict)
        self.loaded = self.net.load_state_dict(state_dict)


def test_a_modules_state_and_random_draws_resume():
    train(Teacher())[1].save_checkpoint("stopped.ckpt")
    resumed, _ = train(teacher := Teacher(), max_epochs=2, checkpoint="stopped.ckpt")
    assert (teacher.optimizer_steps, teacher.loaded.missing_keys) == (10, [])
    assert_same(resumed, train(Teacher(), max_epochs=2)[0])


def test_each_step_has_draws_of_its_own():
    draws = []
    train(with_hook("prepare_step", lambda step: draws.append(torch.rand(()).item())), max_epochs=2)
    assert len(set(draws)) == 10


def test_a_backward_pass_in_a_hook_never_reaches_the_optimiser():
    def backward(step):
        step.outputs(step.x).sum().backward()

    with pytest.raises(ValueError, match=r"torch\.autograd\.grad"):
        train(with_hook("prepare_step", backward))
    tidy = with_hook("prepare_step", lambda step: (backward(step), step.pl_module.zero_grad()))
    assert_same(train(tidy, accumulate_grad_batches=2)[0], train(accumulate_grad_batches=2)[0])


def test_soft_equivariance_keeps_what_a_hook_does_to_its_weights():
    class Halve(TrainingCallback):
        def after_optimizer_step(self, pl_module, optimizer):
            pl_module.nets[0][0].weight.mul_(0.5)

    alone, beside = (train(Halve(), *others)[0]["nets.0.0.weight"] for others in ([], [SoftEquivariance("C4", 0.99)]))
    assert beside.norm() < 1.5 * alone.norm() < train()[0]["nets.0.0.weight"].norm() / 3


def test_a_misspelt_hook_is_refused():
    with pytest.raises(ValueError, match="Own would do nothing"):
        train(with_hook("loss_terms", lambda step: step.model(step.x).sum()))


def test_a_term_may_be_a_plain_zero():
    assert_same(train(with_hook("loss_term", lambda step: 0))[0], train()[0])


def test_state_under_a_key_of_the_base_is_refused():
    class Versioned(TrainingCallback):
        def state_dict(self):
            return {"version": 7}

    with pytest.raises(ValueError, match=r"own state under \['version'\]"):
        Versioned().state_dict()


def test_two_of_one_class_go_by_their_names():
    with pytest.raises(RuntimeError, match="more than one stateful callback"):
        make_trainer(Pairing(), Pairing())
    _, trainer = train(Pairing(name="a"), Pairing(name="b"), type("LogitPairing", (Pairing,), {})())
    assert set(trainer.logged_metrics) == {"train/a/loss", "train/b/loss", "train/logit_pairing/loss"}


def test_hooks_get_the_model_and_the_samples_as_the_step_uses_them():
    class Normalises(Plain):
        def training_step(self, batch, batch_idx):
            logits = self.nets[0]((batch["image"] - 0.5) * batch["gain"])
            return nn.functional.cross_entropy(logits, batch["label"] - 1, ignore_index=-1)

    class Checks(TrainingCallback):
        steps = 0

        def prepare_step(self, step):
            self.steps += 1
            assert_same((step.x, step.y), (x[2:], y[2:]))
            assert_same(step.outputs(step.x), step.pl_module.nets[0]((x[2:] - 0.5) * gain[2:]), atol=1e-6)
            step.x.zero_()

    (x, y), gain = samples(8), torch.rand(8, 1, 1, 1) + 1
    batch = {"image": x.clone(), "gain": gain, "label": (y + 1) * (torch.arange(8) >= 2)}
    make_trainer(checks := Checks()).fit(Normalises(), DataLoader([batch, batch | {"label": 0 * y}], None))
    assert checks.steps == 1
    assert_same(batch["image"], x)


def test_a_term_on_the_weights_serves_a_step_without_labels():
    class Autoencoder(LightningModule):
        def __init__(self, decay=0):
            super().__init__()
            torch.manual_seed(0)
            self.net, self.decay = nn.Linear(4, 4), decay

        def training_step(self, x):
            return (self.net(x) - x).square().mean() + self.decay * self.net.weight.square().sum()

        configure_optimizers = Steps.configure_optimizers

    data, module, by_hand = DataLoader(samples(16)[0], 8), Autoencoder(), Autoencoder(decay=1)
    make_trainer(with_hook("loss_term", lambda step: step.pl_module.net.weight.square().sum())).fit(module, data)
    make_trainer().fit(by_hand, data)
    assert_same(weights(module), weights(by_hand))
    with pytest.raises(TypeError, match="Cannot find inputs and labels"):
        make_trainer(Pairing()).fit(Autoencoder(), data)


def test_taking_gradients_leaves_no_trace():
    class Noisy:
        calls = 0

        def loss(self, batch, batch_idx):
            self.calls += 1
            self.log("runs", 1.0, on_epoch=True, on_step=False, reduce_fx="sum")
            return super().loss((batch[0].add_(0.01 * self.calls * torch.rand(1)), batch[1]), batch_idx)

    class Looks(TrainingCallback):
        def perturb_weights(self, step):
            assert len(step.gradients()) == 12

        def loss_term(self, step):
            self.log("terms", 1.0, on_epoch=True, on_step=False, reduce_fx="sum")

    result, trainer = train(Looks(), mixins=(Noisy,), accumulate_grad_batches=2)
    assert_same(result, train(mixins=(Noisy,), accumulate_grad_batches=2)[0])
    assert trainer.logged_metrics == {"runs": 5, "terms": 5}


def test_a_step_that_raises_leaves_the_true_weights():
    class Fails(Callback):
        def on_before_backward(self, trainer, pl_module, loss):
            assert not torch.equal(module.nets[0][0].weight, before[0])
            raise ArithmeticError

    module, before = Plain(), list(Plain().parameters())
    with pytest.raises(ArithmeticError):
        make_trainer(Uphill(), Fails()).fit(module, loader())
    assert_same(list(module.parameters()), before)


@pytest.mark.parametrize(
    ("name", "hook", "message"),
    [
        ("change_batch", lambda step: step.x, r"whole batch: use step\.with_inputs"),
        ("change_batch", lambda step: step.with_inputs(step.x[0]), r"shape of step\.x, \(8, 1, 4, 4\)"),
        ("loss_term", lambda step: step.model(step.x), r"Own\.loss_term must return a tensor of one number"),
        ("loss_term", lambda step: step.model(step.x).sum().detach(), "no gradient"),
        ("loss_term", lambda step: step.gradients(), "only in perturb_weights"),
        ("perturb_weights", lambda step: step.pl_module.state_dict(), "not their names"),
        ("perturb_weights", lambda step: {p: p.sum() for p in step.gradients()}, "tensors of their shapes"),
    ],
)
def test_a_wrong_result_is_refused(name, hook, message):
    trainer = make_trainer(with_hook(name, hook))
    with pytest.raises((TypeError, ValueError), match=message):
        trainer.fit(Plain(), loader())
    assert trainer.global_step == 0


@pytest.mark.parametrize("kind", [Pairing, Uphill])
@pytest.mark.parametrize(
    ("mixin", "reason"),
    [(TwoOptimizers, "2 optimisers"), (TwoBackwards, "more than once"), (BareBackward, r"instead of loss\.backward")],
)
def test_a_step_without_a_single_loss_is_refused(kind, mixin, reason):
    with pytest.raises(ValueError, match=reason):
        train(kind(), mixins=(mixin,))


def test_a_second_change_of_the_batch_is_refused():
    with pytest.raises(ValueError, match=r"AdversarialTraining and Attacked .* Keep one"):
        train(Attacked(), AdversarialTraining(FGSM(0.1)))
