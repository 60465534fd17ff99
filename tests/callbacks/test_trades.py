"""TRADES on modules as strangers write them, against a plain torch loop in float64."""

import copy
import pickle

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.tuner import Tuner
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

from lightning_robust import Ensemble, InputSpace
from lightning_robust.attacks import FGSM
from lightning_robust.callbacks import AWP, TRADES, AdversarialTraining, FastAdversarialTraining, TrainingCallback
from lightning_robust.core.threat.noise import derive_seed, normal_from_uniform, uniform_per_sample
from tests.support import CLASSES, assert_same, largest_gap, make_trainer, samples, weights

pytestmark = pytest.mark.filterwarnings("ignore:Predictions have collapsed")

EPS, BETA, STEPS, SEED = 0.1, 4.0, 3, 5


def cnn(outputs=CLASSES):
    return nn.Sequential(nn.Conv2d(1, 3, 3), nn.BatchNorm2d(3), nn.Tanh(), nn.Flatten(), nn.Linear(12, outputs))


class Direct(pl.LightningModule):
    """`logits_at` is the function that its step computes, and `passes` counts a step's passes in train mode."""

    passes = 2

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = self.build().double()

    build = staticmethod(cnn)

    def labels(self, y):
        return y

    def logits_at(self, x, y):
        return self.net(x)

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self.logits_at(*batch), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)


class Normalises(Direct):
    def logits_at(self, x, y):
        return self.net((x - 0.4) / 0.3)


class WorksInPlace(Normalises):
    def training_step(self, batch, batch_idx):
        logits = self.net(batch[0].sub_(0.4).div_(0.3))
        loss = F.cross_entropy(logits, batch[1])
        logits.detach().zero_()
        return loss


class ScalesItsLogits(Direct):
    def logits_at(self, x, y):
        return self.net(x) / 2


class MixesUp(Direct):
    def logits_at(self, x, y):
        share, order = torch.rand((), dtype=x.dtype).item(), torch.randperm(len(x))
        self.mix = share, order
        return self.net(share * x + (1 - share) * x[order])

    def training_step(self, batch, batch_idx):
        logits, y, (share, order) = self.logits_at(*batch), batch[1], self.mix
        return share * F.cross_entropy(logits, y) + (1 - share) * F.cross_entropy(logits, y[order])


class MixesUpSometimes(MixesUp):
    def logits_at(self, x, y):
        self.mix = 1.0, torch.arange(len(x))
        return super().logits_at(x, y) if y[0] != FIRST_LABEL else self.net(x)


class IgnoresLabels(Direct):
    def labels(self, y):
        return y.index_fill(0, torch.tensor([1, 4]), -100)


class IgnoresAndNormalises(IgnoresLabels, Normalises):
    pass


class DropsSamples(IgnoresLabels):
    def logits_at(self, x, y):
        return x.new_zeros(len(x), CLASSES).index_put((y >= 0,), self.net(x[y >= 0]))

    def training_step(self, batch, batch_idx):
        x, y = batch
        return F.cross_entropy(self.net(x[y >= 0]), y[y >= 0])


class CallsItsNetTwice(Direct):
    passes = 3

    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx) + 0.1 * self.net(batch[0].flip(3)).square().mean()


class GivesProbabilities(Direct):
    def build(self):
        return cnn().append(nn.Softmax(dim=1))

    def logits_at(self, x, y):
        return self.net(x).log()

    def training_step(self, batch, batch_idx):
        return F.nll_loss(self.net(batch[0]).log(), batch[1])


class GivesOneLogit(Direct):
    def build(self):
        return cnn(1)

    def labels(self, y):
        return (y % 2).double()

    def logits_at(self, x, y):
        return F.pad(self.net(x), (1, 0))

    def training_step(self, batch, batch_idx):
        return F.binary_cross_entropy_with_logits(self.net(batch[0]).squeeze(1), batch[1])


class GivesOneProbability(GivesOneLogit):
    def build(self):
        return cnn(1).append(nn.Sigmoid())

    def logits_at(self, x, y):
        return F.pad(self.net(x).logit(), (1, 0))

    def training_step(self, batch, batch_idx):
        return F.binary_cross_entropy(self.net(batch[0]).squeeze(1), batch[1])


class GivesADict(Direct):
    def forward(self, x):
        return {"input": x, "logits": self.net(x)}

    def training_step(self, batch, batch_idx):
        return {"loss": F.cross_entropy(self(batch[0])["logits"], batch[1])}


class MasksAClass(Direct):
    def labels(self, y):
        return y.clamp(max=CLASSES - 2)

    def logits_at(self, x, y):
        return self.net(x)[:, :-1]

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self.net(batch[0]).index_fill(1, torch.tensor(CLASSES - 1), -torch.inf), batch[1])


class TrainsMembersApart(Direct):
    passes = 3

    def build(self):
        return Ensemble([cnn(), cnn()], "probabilities")

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, batch_idx):
        return sum(F.cross_entropy(member(batch[0]), batch[1]) for member in self.net.members)


FIRST_LABEL = samples(8)[1][0]


def batches(module, count=3):
    return [(x.double(), module.labels(y)) for x, y in (samples(8, seed) for seed in range(count))]


def divergences(clean, moved):
    p, q = clean.softmax(dim=1), moved.softmax(dim=1)
    return (p * (p / q).log()).sum(dim=1)


def search(logits_at, x, labelled, batch_idx, norm):
    """Of the library it takes only the noise of the start."""
    noise = normal_from_uniform(uniform_per_sample(x, 16, derive_seed(SEED, 0, batch_idx, 0))).double().view_as(x)
    target, found = logits_at(x).detach(), (x + 0.001 * noise * labelled.view(-1, 1, 1, 1)).clamp(0, 1)
    for _ in range(STEPS):
        (gradient,) = torch.autograd.grad(divergences(target, logits_at(found.requires_grad_()))[labelled].sum(), found)
        if norm == "linf":
            delta = (found - x + EPS * 2.5 / STEPS * gradient.sign()).clamp(-EPS, EPS)
        else:
            delta = (found - x + 2 * EPS / STEPS * F.normalize(gradient, dim=(1, 2, 3), eps=1e-300)).flatten(1)
            delta = (delta * (EPS / delta.norm(dim=1, keepdim=True)).clamp(max=1)).view_as(x)
        found = (x + delta).clamp(0, 1).detach()
    return found


def by_hand(module, data, norm="linf", beta=BETA, change=lambda x, y: x):
    optimizer = module.configure_optimizers()
    for batch_idx, (x, y) in enumerate(data):
        draws, labelled = torch.get_rng_state(), y >= 0

        def logits_at(inputs, y=y, draws=draws):
            with torch.random.fork_rng(devices=[]):
                torch.set_rng_state(draws)
                return module.logits_at(inputs, y)

        module.eval()
        adversarial, changed = search(logits_at, x, labelled, batch_idx, norm), change(x.clone(), y)
        module.train()
        loss = module.training_step((changed, y), batch_idx)
        loss = loss["loss"] if isinstance(loss, dict) else loss
        norms = [layer for layer in module.modules() if isinstance(layer, nn.BatchNorm2d)]
        for layer in norms:
            layer.track_running_stats = False
        clean = logits_at(x)
        for layer in norms:
            layer.track_running_stats = True
        optimizer.zero_grad()
        (loss + beta * divergences(clean, logits_at(adversarial))[labelled].mean()).backward()
        optimizer.step()
    return weights(module)


def fit(module, *callbacks, data=None, **settings):
    trainer = make_trainer(*callbacks, precision="64-true", **settings)
    trainer.fit(module, iter(batches(module) if data is None else data))
    return trainer


def trades(**settings):
    return TRADES(EPS, BETA, STEPS, seed=SEED, **settings)


def passes_in_training(module):
    passes, first = [], next(layer for layer in module.modules() if isinstance(layer, nn.Conv2d))
    first.register_forward_pre_hook(lambda layer, _: passes.append(1) if layer.training else None)
    return passes


QUICK = [Direct, MixesUp, TrainsMembersApart]
SLOW = [
    *(Normalises, WorksInPlace, ScalesItsLogits, MixesUpSometimes, IgnoresLabels, IgnoresAndNormalises, DropsSamples),
    *(CallsItsNetTwice, GivesProbabilities, GivesOneLogit, GivesOneProbability, GivesADict, MasksAClass),
]


@pytest.mark.parametrize("kind", [*QUICK, *(pytest.param(kind, marks=pytest.mark.slow) for kind in SLOW)])
def test_same_weights_as_a_plain_loop_with_no_pass_to_spare(kind):
    expected = by_hand(module := kind(), batches(module))
    passes = passes_in_training(module := kind())
    fit(module, trades())
    assert_same(weights(module), expected, atol=1e-9)
    assert len(passes) == 3 * kind.passes
    assert largest_gap(*({k: v for k, v in w.items() if "weight" in k} for w in (expected, without_term(kind)))) > 1e-4


def without_term(kind):
    return by_hand(module := kind(), batches(module), beta=0)


def test_in_l2():
    data = [(0.25 + x / 2, y) for x, y in batches(Direct())]  # away from the bounds, where projections may differ
    fit(module := Direct(), trades(norm="l2"), data=data)
    assert_same(weights(module), by_hand(Direct(), data, norm="l2"), atol=1e-9)


@pytest.mark.slow
def test_normalised_batches_with_their_space_train_like_a_step_that_normalises(monkeypatch):
    monkeypatch.setattr("lightning_robust.core.threat.noise._hashes", lambda x: torch.arange(len(x))[:, None])
    data = [((x - 0.4) / 0.3, y) for x, y in batches(Direct())]
    fit(module := Direct(), trades(space=InputSpace(mean=0.4, std=0.3)), data=data)
    fit(expected := Normalises(), trades())
    assert_same(weights(module), weights(expected), atol=1e-7)


class Darkens(TrainingCallback):
    def change_batch(self, step):
        return step.with_inputs(step.x / 2)


@pytest.mark.slow
def test_the_term_stays_on_the_clean_batch_when_another_callback_changes_the_steps():
    fit(module := Direct(), trades(), Darkens())
    assert_same(weights(module), by_hand(Direct(), batches(module), change=lambda x, y: x / 2), atol=1e-9)
    fit(module := Direct(), trades(), AdversarialTraining(FGSM(0.05)))
    expected = by_hand(twin := Direct(), batches(module), change=lambda x, y: FGSM(0.05)(twin.net, x, y))
    assert_same(weights(module), expected, atol=1e-9)


@pytest.mark.slow
def test_beside_fast_training_it_measures_the_same_divergence():
    alone, beside = (
        fit(Direct(), trades(), *others, max_steps=1).logged_metrics for others in ([], [FastAdversarialTraining(EPS)])
    )
    assert beside["train/trades/kl"] == pytest.approx(alone["train/trades/kl"].item(), rel=1e-9)
    assert beside["train/trades/task_loss"] > alone["train/trades/task_loss"]


class UsesUpAGraph(Direct):
    """Its first loss only serves a search of its own."""

    def training_step(self, batch, batch_idx):
        x, y = batch
        loss = F.cross_entropy(self.net(x), y)
        gradients = torch.autograd.grad(loss, list(self.net[-1].parameters()))
        return F.cross_entropy(self.net(x), y) / (1 + gradients[0].norm())


@pytest.mark.slow
def test_scores_whose_graph_the_step_has_used_up_are_made_again():
    fit(module := UsesUpAGraph(), trades())
    assert_same(weights(module), by_hand(UsesUpAGraph(), batches(module)), atol=1e-9)


@pytest.mark.slow
def test_a_named_classifier_is_regularised_in_place_of_the_steps_scores():
    class Named(TrainsMembersApart):
        def logits_at(self, x, y):
            return self.net.members[1](x)

        def training_step(self, batch, batch_idx):
            return F.cross_entropy(self(batch[0]), batch[1])

    fit(module := Named(), trades(model="net.members.1"))
    assert_same(weights(module), by_hand(Named(), batches(module)), atol=1e-9)


@pytest.mark.slow
def test_under_manual_optimisation_scores_outside_the_net_are_reused_too():
    class Manual(ScalesItsLogits):
        automatic_optimization = False

        def training_step(self, batch, batch_idx):
            self.optimizers().zero_grad()
            self.manual_backward(super().training_step(batch, batch_idx))
            self.optimizers().step()

    passes = passes_in_training(module := Manual())
    fit(module, trades())
    assert_same(weights(module), by_hand(ScalesItsLogits(), batches(module)), atol=1e-9)
    assert len(passes) == 3 * 2


@pytest.mark.slow
def test_a_step_that_takes_bytes_gets_a_ball_in_pixels():
    class TakesBytes(Direct):
        def training_step(self, batch, batch_idx):
            return F.cross_entropy(self.net(batch[0].double() / 255), batch[1])

    data = [((255 * x).byte(), y) for x, y in batches(Direct())]
    fit(module := TakesBytes(), trades(), data=data)
    assert_same(weights(module), by_hand(Direct(), [(x.double() / 255, y) for x, y in data]), atol=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("copy_of", [copy.deepcopy, lambda net: pickle.loads(pickle.dumps(net))])
def test_a_copy_that_the_step_makes_of_its_net_is_a_net_of_its_own(copy_of):
    class Snapshots(Direct):
        def training_step(self, batch, batch_idx):
            copies.append(copy_of(self.net))
            return super().training_step(batch, batch_idx)

    copies, x = [], samples(4)[0].double()
    fit(Snapshots(), trades(), max_steps=1)
    of_the_real_step = next(net for net in copies if net.training)
    assert_same(of_the_real_step(x), Direct().net(x))


def compile_method(module, backend):
    module.logits_at = torch.compile(module.logits_at, backend=backend)


def wrap_net(module, backend):
    module.net = torch.compile(module.net, backend=backend)


def compile_forward(module, backend):
    module.net.forward = torch.compile(module.net.forward, backend=backend)


COMPILATIONS = {
    "the module": lambda module, backend: torch.compile(module, backend=backend),
    "a wrapped net": wrap_net,
    "a net in place": lambda module, backend: module.net.compile(backend=backend),
    "the net's forward": compile_forward,
    "a method that calls the net": compile_method,
}


@pytest.mark.slow
@pytest.mark.parametrize("how", COMPILATIONS)
@pytest.mark.parametrize("kind", [Direct, ScalesItsLogits])
def test_compiled_it_gives_the_same_weights_and_compiles_nothing_after_the_first_steps(kind, how):
    class Counts(pl.Callback):
        def on_train_batch_end(self, *_):
            counts.append(len(graphs))

    torch.compiler.reset()
    module, graphs, counts = kind(), [], []
    data = batches(module, 5)
    compiled = COMPILATIONS[how](module, lambda graph, _: graphs.append(graph) or graph.forward)
    fit(module if compiled is None else compiled, trades(), Counts(), data=copy.deepcopy(data))
    assert_same(list(weights(module).values()), list(by_hand(kind(), data).values()), atol=1e-9)
    assert counts[1] == counts[-1]


@pytest.mark.slow
def test_the_outputs_of_a_wrapped_net_are_reused():
    module, modes = Direct(), []
    wrap_net(module, "eager")
    module.net.register_forward_pre_hook(lambda net, _: modes.append(net.training))
    fit(module, trades())
    assert modes.count(True) == 3 * 2


@pytest.mark.slow
def test_with_dropout_the_clean_logits_are_those_of_the_steps_own_draw():
    class Drops(Direct):
        def build(self):
            return cnn().insert(4, nn.Dropout())

    module, logits = Drops(), []
    module.net.register_forward_hook(lambda net, _, output: logits.append(output) if net.training else None)
    logged = fit(module, trades(), max_steps=1).logged_metrics
    assert logged["train/trades/kl"] == pytest.approx(divergences(*logits).mean().item())
    assert logged["train/trades/loss"] == pytest.approx(BETA * logged["train/trades/kl"].item())


@pytest.mark.slow
def test_awp_adds_two_passes_and_no_second_search():
    counts = []
    for callbacks in ([trades()], [trades(), AWP()]):
        module, modes = Direct(), []
        module.net.register_forward_pre_hook(lambda net, _, modes=modes: modes.append(net.training))
        fit(module, *callbacks, max_steps=1)
        counts.append((modes.count(False), modes.count(True)))
    assert counts[1] == (counts[0][0], 4)


@pytest.mark.slow
def test_the_learning_rate_finder_searches_without_the_recipe_and_leaves_it_working():
    data = DataLoader(batches(Direct()), batch_size=None)

    def losses_and_weights(*callbacks):
        module, trainer = Direct(), make_trainer(*callbacks, precision="64-true")
        finder = Tuner(trainer).lr_find(module, data, num_training=3, update_attr=False)
        trainer.fit(module, data)
        return finder.results["loss"], weights(module)

    losses, found = losses_and_weights(trades(), AWP())
    assert losses == losses_and_weights()[0]
    fit(expected := Direct(), trades(), AWP())
    assert_same(found, weights(expected))


@pytest.mark.slow
def test_a_batch_without_labels_gets_no_term():
    class Sums(Direct):
        def training_step(self, batch, batch_idx):
            return F.cross_entropy(self.net(batch[0]), batch[1], reduction="sum")

    data = [(x, torch.full_like(y, -100)) for x, y in batches(Direct(), 1)]
    module = Sums()
    assert not fit(module, trades(), data=data).logged_metrics
    assert_same(list(module.parameters()), list(Sums().parameters()))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"eps": 8}, "255"),
        ({"eps": -0.1}, "eps must be at least 0"),
        ({"beta": float("nan")}, "beta must be"),
        ({"steps": 0}, "steps must be at least 1"),
        ({"norm": "l0"}, "norm"),
        ({"eps": FGSM(0.1)}, "eps must be a number"),
    ],
)
def test_bad_settings_fail_at_once(settings, message):
    with pytest.raises((TypeError, ValueError), match=message):
        TRADES(**({"eps": 0.1} | settings))


class Regresses(GivesOneLogit):
    def labels(self, y):
        return y.double() / 7

    def training_step(self, batch, batch_idx):
        return F.mse_loss(self.net(batch[0]).squeeze(1), batch[1])


class HasSeveralLabels(Direct):
    def labels(self, y):
        return (F.one_hot(y, CLASSES) + F.one_hot((y + 1) % CLASSES, CLASSES)).double()

    def training_step(self, batch, batch_idx):
        return F.binary_cross_entropy_with_logits(self.net(batch[0]), batch[1])


@pytest.mark.parametrize(
    ("kind", "message"), [(Regresses, "no classifier"), (HasSeveralLabels, "TRADES needs classes.*multi-label")]
)
def test_a_step_whose_outputs_are_no_distribution_is_refused(kind, message):
    with pytest.raises(ValueError, match=message):
        fit(kind(), trades())
