"""A training step waits for the device at most three times, and still trains, warns and refuses as on a CPU."""

import copy
import pickle
import warnings
from collections import Counter
from functools import partial
from itertools import pairwise

import lightning.pytorch as pl
import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, one_hot
from torch.utils.data import DataLoader

from lightning_robust import Ensemble, InputSpace, RobustnessWarning
from lightning_robust.attacks import FGSM, PGD, Attack
from lightning_robust.callbacks import (
    ADP,
    AWP,
    DVERGE,
    IGAT,
    TRADES,
    AdvEOAP,
    AdversarialTraining,
    EnsemblePenalty,
    FastAdversarialTraining,
)
from lightning_robust.modules import AdvEOAPEnsemble, Classifier, EnsembleClassifier
from tests.devices.simulator import counting_waits, like_mps
from tests.support import CLASSES, Flat, Function, assert_same, counting, make_trainer, samples

pytestmark = pytest.mark.filterwarnings("ignore:Predictions have collapsed")  # the nets are untrained

SPACE = InputSpace(mean=0.4, std=0.25)
WEAK = partial(PGD, 0.05, 2)


def nets(count=2):
    torch.manual_seed(1)
    return [nn.Sequential(nn.Flatten(), nn.Linear(16, 8), nn.Tanh(), nn.Linear(8, CLASSES)) for _ in range(count)]


def batches(count=3, size=8, change=lambda x, y: (x, y)):
    return [change(*samples(size, seed)) for seed in range(count)]


class Direct(pl.LightningModule):
    def __init__(self, model=None):
        super().__init__()
        self.model = Ensemble(nets()) if model is None else model

    def forward(self, x):
        return self.model(x)

    def training_step(self, batch, batch_idx):
        x, y = batch
        return cross_entropy(self(x), y)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


class Listed(Direct):
    def __init__(self, count=2):
        super().__init__(nn.ModuleList(nets(count)))

    def forward(self, x):
        return torch.stack([net(x) for net in self.model]).mean(dim=0)


class Normalises(Direct):
    def training_step(self, batch, batch_idx):
        x, y = batch
        return cross_entropy(self((x - 0.4) / 0.25), y.long(), label_smoothing=0.1)


class LogsAccuracy(Direct):
    def training_step(self, batch, batch_idx):
        x, y = batch
        logits = self(2 * x - 1)
        self.log("accuracy", (logits.argmax(dim=1) == y).float().mean())
        return cross_entropy(logits, y)


class SmoothsByHand(Direct):
    def training_step(self, batch, batch_idx):
        x, y = batch
        return -((0.9 * one_hot(y, CLASSES) + 0.1 / CLASSES) * self(x).log_softmax(dim=1)).sum(dim=1).mean()


class MixesUp(Direct):
    def training_step(self, batch, batch_idx):
        x, y = batch
        logits = self(0.7 * x + 0.3 * x.roll(1, 0))
        return 0.7 * cross_entropy(logits, y) + 0.3 * cross_entropy(logits, y.roll(1, 0))


class ReadsNames(Direct):
    def training_step(self, batch, batch_idx):
        return cross_entropy(self(batch["image"]), batch["label"])


def with_ignored(x, y):
    return x, y.index_fill(0, torch.tensor([1, 6]), -100)


def with_soft_labels(x, y):
    return x, 0.7 * one_hot(y, CLASSES) + 0.3 * one_hot(y.roll(1), CLASSES)


SET_UPS = {
    "an Ensemble": (Direct, lambda x, y: (x, y)),
    "a ModuleList of four": (partial(Listed, 4), lambda x, y: (x, y)),
    "a step that normalises": (Normalises, lambda x, y: (x, y)),
    "a step that logs its accuracy first": (LogsAccuracy, lambda x, y: (x, y)),
    "labels smoothed by hand": (SmoothsByHand, lambda x, y: (x, y)),
    "mixup in the step": (MixesUp, lambda x, y: (x, y)),
    "soft labels": (Direct, with_soft_labels),
    "one-hot labels": (Direct, lambda x, y: (x, one_hot(y, CLASSES).float())),
    "ignored labels": (Direct, with_ignored),
    "ignored labels in a step that normalises": (Normalises, with_ignored),
    "file names in the batch": (ReadsNames, lambda x, y: {"image": x, "label": y, "name": list("abcdefgh")}),
    "our module": (lambda: EnsembleClassifier(nets(), mean=0.4, std=0.25, optimizer="sgd"), lambda x, y: (x, y)),
    "our module, soft labels": (lambda: Classifier(Ensemble(nets()), optimizer="sgd"), with_soft_labels),
    "our module, a vote": (lambda: EnsembleClassifier(nets(), "vote", optimizer="sgd"), lambda x, y: (x, y)),
}
METHODS = {"AdversarialTraining": AdversarialTraining, "AdvEOAP": AdvEOAP, "IGAT": IGAT}


def cases(names, quick):
    return [pytest.param(name, marks=() if name == quick else pytest.mark.slow) for name in names]


class Snapshots(pl.Callback):
    def __init__(self, waits):
        self.waits, self.taken = waits, []

    def on_train_batch_end(self, *_):
        self.taken.append(Counter(self.waits))


def fit(module, callbacks, data, **settings):
    """The waits of each step after the first."""
    with counting_waits() as waits:
        snapshots = Snapshots(waits)
        make_trainer(*callbacks, snapshots, **settings).fit(module, DataLoader(data, batch_size=None))
    return [after - before for before, after in pairwise(snapshots.taken)]


def check_steps(make_module, make_callbacks, data, on_device, most=3):
    on_cpu, module = make_module(), make_module()
    fit(on_cpu, make_callbacks(), data)
    with like_mps():
        steps = fit(module, make_callbacks(), data, **on_device())
    assert len(steps) == len(data) - 1
    assert all(waits.total() <= most for waits in steps), steps
    is_simulated = not isinstance(on_device()["accelerator"], str)
    assert_same(module.cpu().state_dict(), on_cpu.state_dict(), atol=1e-5 if is_simulated else 1e-3)


@pytest.mark.parametrize("set_up", cases(SET_UPS, quick="our module"))
@pytest.mark.parametrize("method", METHODS)
def test_a_step_waits_at_most_three_times(gpu, on_device, method, set_up):
    make_module, change = SET_UPS[set_up]
    check_steps(make_module, lambda: [METHODS[method](WEAK())], batches(change=change), on_device)


@pytest.mark.parametrize("set_up", cases(SET_UPS, quick="ignored labels"))
def test_so_does_one_with_trades_and_awp(gpu, on_device, set_up):
    make_module, change = SET_UPS[set_up]
    data, reads_twice = batches(change=change), set_up == "our module, soft labels"
    if reads_twice:
        check_steps(make_module, lambda: [TRADES(0.05, steps=2)], data, on_device)
    check_steps(make_module, lambda: [TRADES(0.05, steps=2), AWP()], data, on_device, most=3 + reads_twice)


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_awp_adds_no_wait_to_the_other_methods_on_our_module(gpu, on_device, method):
    check_steps(SET_UPS["our module"][0], lambda: [METHODS[method](WEAK()), AWP()], batches(), on_device)


SETTINGS = {
    "warm-up": lambda: AdversarialTraining(WEAK(space=SPACE), warmup_epochs=2),
    "clean_share": lambda: AdversarialTraining(WEAK(space=SPACE), clean_share=0.5),
    "l2": lambda: AdversarialTraining(PGD(0.3, 3, norm="l2", restarts=2, space=SPACE)),
    "FGSM": lambda: AdversarialTraining(FGSM(0.05, space=SPACE)),
    "AdvEOAP": lambda: AdvEOAP(PGD(0.3, 6, norm="l2", space=SPACE)),
    "IGAT": lambda: IGAT(WEAK(space=SPACE), wrong_class="worst"),
    "ADP": lambda: ADP(),
    "AdvADP": lambda: ADP(WEAK(space=SPACE)),
    "DVERGE": lambda: DVERGE(steps=2, space=SPACE),
    "DVERGE with an attack": lambda: DVERGE(steps=2, space=SPACE, attack=WEAK(space=SPACE)),
    "EnsemblePenalty": lambda: EnsemblePenalty(lambda members, x, y: members[0](x).square().mean()),
}


@pytest.mark.parametrize("name", cases(SETTINGS, quick="warm-up"))
def test_settings_and_normalised_batches_add_no_wait(gpu, on_device, name):
    data = batches(change=lambda x, y: with_ignored(SPACE.from_pixels(x), y))
    check_steps(Direct, lambda: [SETTINGS[name]()], data, on_device)


@pytest.mark.slow
@pytest.mark.parametrize("set_up", ["our module", "ignored labels in a step that normalises", "mixup in the step"])
def test_fast_training_waits_more_only_in_the_step_of_a_check(gpu, on_device, set_up):
    make_module, change = SET_UPS[set_up]
    callback = FastAdversarialTraining(0.05, check_every_n_steps=4)
    with like_mps():
        steps = fit(make_module(), [callback], batches(6, change=change), **on_device())
    assert [number for number, waits in enumerate(steps, start=2) if waits.total() > 3] == [4]


@pytest.mark.slow
@pytest.mark.parametrize("members", [2, 4])
def test_our_ensemble_waits_five_times_on_soft_labels(gpu, on_device, members):
    """Its step computes the classes for its accuracy, so it is watched on each batch."""
    make_module = lambda: EnsembleClassifier(nets(members), optimizer="sgd")  # noqa: E731
    check_steps(make_module, lambda: [AdvEOAP(WEAK())], batches(change=with_soft_labels), on_device, most=5)


@pytest.mark.slow
def test_checking_the_fast_path_adds_no_wait(gpu, on_device, caplog):
    def make_module():
        torch.manual_seed(0)
        layers = nn.Conv2d(1, 8, 3, 8), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(512, CLASSES)
        return Classifier(nn.Sequential(*layers), optimizer="sgd", lr=0.001)

    data = batches(size=16, change=lambda x, y: (nn.functional.interpolate(x, 64, mode="bilinear"), y))
    with caplog.at_level("DEBUG", "lightning_robust.attacks"):
        check_steps(make_module, lambda: [AdversarialTraining(WEAK())], data, on_device)
    assert sum("The attack takes the" in message for message in caplog.messages) == 2 * len(data)


@pytest.mark.slow
def test_a_module_that_brings_its_method_waits_at_most_three_times(gpu, on_device):
    module = AdvEOAPEnsemble(CLASSES, 1, num_members=2, architecture="cnn4", steps=1, mean=0.4, std=0.25)
    data = batches(2, 2, lambda x, y: (nn.functional.interpolate(x, 16), y))
    assert fit(module, [], data, **on_device())[0].total() <= 3


def set_pixel(x, value):
    return x.flatten().index_fill(0, torch.tensor([100]), value).view_as(x)


BAD_BATCHES = {
    "NaN": (WEAK(), lambda x, y: (set_pixel(x, torch.nan), y), "NaN or infinity"),
    "out of bounds": (WEAK(), lambda x, y: (set_pixel(x, 3), y), "outside the bounds"),
    "plain pixels": (WEAK(space=SPACE), lambda x, y: ((255 * SPACE.to_pixels(x)).round() / 255, y), "plain pixels"),
    "a class too high": (WEAK(), lambda x, y: (x, y + CLASSES), "out of range"),
    "a negative class": (WEAK(), lambda x, y: (x, y - CLASSES), "out of range"),
    "soft labels that do not sum to 1": (WEAK(), lambda x, y: (x, one_hot(y, CLASSES) * 2.0), "sum to 1"),
}


@pytest.mark.parametrize("name", cases(BAD_BATCHES, quick="NaN"))
@pytest.mark.parametrize("method", cases(["AdversarialTraining", "AdvEOAP"], quick="AdvEOAP"))
def test_a_bad_batch_gets_the_error_of_the_cpu_before_the_weights_change(on_device, method, name):
    attack, spoil, message = BAD_BATCHES[name]
    good, bad = batches(2, change=lambda x, y: (attack.space.from_pixels(x), y))
    stopped, errors = Direct(), []
    fit(stopped, [METHODS[method](attack)], [good], **on_device())
    for settings in ({}, on_device()):
        with pytest.raises(ValueError, match=message) as error:
            fit(module := Direct(), [METHODS[method](attack)], [good, spoil(*bad)], **settings)
        errors.append(str(error.value))
    assert errors[0] == errors[1]
    assert_same(module.cpu().state_dict(), stopped.cpu().state_dict(), atol=1e-6)


ODD_MODELS = {
    "all zero": lambda net, x: net(Flat.apply(x)),
    "NaN or infinite outputs": lambda net, x: net(x) if net.training else net(x) / (x[:, 0, 0, :1] > 0.5),
    "depends on the rest of its batch": lambda net, x: net(x - x.mean(dim=0)),
}


@pytest.mark.parametrize("message", cases(ODD_MODELS, quick="all zero"))
def test_warnings_are_those_of_the_cpu(on_device, message):
    def warnings_and_weights(**settings):
        module = Direct(Function(nets(1)[0], ODD_MODELS[message]))
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", RobustnessWarning)
            fit(module, [AdversarialTraining(WEAK())], batches(), **settings)
        return {str(each.message) for each in caught if each.category is RobustnessWarning}, module.cpu().state_dict()

    (expected, expected_weights), (found, weights) = warnings_and_weights(), warnings_and_weights(**on_device())
    assert any(message in each for each in expected)
    assert found == expected
    assert_same(weights, expected_weights, atol=1e-4)


@pytest.mark.filterwarnings("ignore:For some samples the input gradients", "ignore:eps is close to the rounding")
def test_what_only_warns_adds_no_wait_and_no_pass(gpu, on_device):
    def passes_and_waits(**settings):
        model, sizes = counting(Function(nets(1)[0], ODD_MODELS["all zero"]))
        steps = fit(Direct(model), [AdversarialTraining(PGD(1e-8, 2))], batches(2), **settings)
        return len(sizes), steps[0].total()

    passes, waits = passes_and_waits(**on_device())
    assert passes == passes_and_waits()[0]
    assert waits <= 3


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:For some samples the input gradients")
def test_a_rare_case_that_recurs_repeats_only_the_first_attack(gpu, on_device):
    def passes(steps, **settings):
        model, sizes = counting(Function(nets(1)[0], lambda net, x: net(x.sqrt())))
        black = batches(steps, change=lambda x, y: (x * (x > 0.3), y))
        fit(Direct(model), [AdversarialTraining(WEAK(random_start=False))], black, **settings)
        return len(sizes)

    assert passes(3, **on_device()) - passes(3) == passes(1, **on_device()) - passes(1) > 0


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.filterwarnings("ignore:A sample's output depends")
def test_a_users_attack_runs_once(on_device, method):
    calls = []

    class Darken(Attack):
        def perturb(self, model, x, y):
            calls.append(len(x))
            return (x - self.eps).clamp(min=0)

    def darken(model, x, y):
        return Darken(0.05).perturb(model, x, y)

    for attack in (Darken(0.05), darken):
        members = [Function(net, ODD_MODELS["depends on the rest of its batch"]) for net in nets()]
        fit(Direct(Ensemble(members)), [METHODS[method](attack)], batches(2), **on_device())
    assert len(calls) == 2 * 2 * (2 if method == "AdvEOAP" else 1)


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_a_callback_that_has_run_can_be_copied(on_device, method):
    fit(first := Direct(), [callback := METHODS[method](WEAK())], batches(2), **on_device())
    vars(callback).pop("log"), vars(callback).pop("log_dict")  # Lightning has bound them to the module
    for twin in (copy.deepcopy(callback), pickle.loads(pickle.dumps(callback))):
        fit(module := Direct(), [twin], batches(2), **on_device())
        assert_same(module.state_dict(), first.state_dict(), atol=1e-6)
