"""A batch that is worked through in slabs gives what it gives whole, in less memory."""

import itertools
import math
import re

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from lightning_robust import InputSpace, RobustnessWarning
from lightning_robust.attacks import APGD, FGSM, PGD, Attack, Square, Transfer, Triage, WorstCase
from lightning_robust.attacks.internal import Outcome, check_for_evaluation, run_attack, takes_slabs
from lightning_robust.audit import audit
from lightning_robust.audit._settings import OPTIONAL_SECTIONS
from lightning_robust.core import slabs
from lightning_robust.core.probe.probed_model import ProbedModel
from lightning_robust.core.progress import listen_to_progress
from lightning_robust.core.threat.noise import uniform_per_sample
from lightning_robust.core.threat.threat_model import ThreatModel
from lightning_robust.geometric import BoxSearch
from lightning_robust.geometric._peak_memory import peak_bytes
from lightning_robust.metrics import AccuracyCurve, AdversarialAccuracy, RobustnessMetric
from tests.core.test_following_steps import MOVED, WITH_A_LOSS, audited, batches, monitored, trained_on
from tests.support import Function, loader, outcomes_of, samples

X, Y = samples(11)
NORMALISED = InputSpace(mean=0.5, std=0.25)


@pytest.fixture
def split(monkeypatch):
    """From its call on, a slab holds this many samples like those of `x`."""

    def set_size(x=X, count=4):
        for name in ("_WHOLE_BYTES", "_SLAB_BYTES"):
            monkeypatch.setattr(slabs, name, count * x[0].nbytes)

    return set_size


class Darken(Attack):
    def perturb(self, model, x, y):
        self.sizes.append(len(x))
        return (x - self.eps).clamp(min=0)


@given(st.integers(1, 3000), st.integers(1, 2**22))
def test_slabs_cover_the_batch_and_none_is_split_again(count, entries):
    x = torch.zeros(1).expand(count, entries)
    parts = slabs.slabs_of(x)
    assert [row for part in parts for row in range(count)[part]] == list(range(count))
    assert all(len(x[part]) == 1 or 0 < x[part].nbytes <= 8 * 2**20 for part in parts)
    assert all(len(slabs.slabs_of(x[part])) == 1 for part in parts)


@pytest.mark.parametrize(
    ("shape", "device", "count"),
    [
        ((1000, 1, 28, 28), "cpu", 1),
        ((600, 3, 32, 32), "cpu", 1),
        ((128, 3, 224, 224), "cpu", 13),
        ((128, 3, 224, 224), "meta", 1),
    ],
)
def test_only_large_batches_on_a_cpu_are_split(shape, device, count):
    assert len(slabs.slabs_of(torch.zeros(1, device=device).expand(shape))) == count


@pytest.mark.parametrize(
    "attack",
    [
        PGD(0.15, 4, restarts=2),
        PGD(0.15, 3, early_stop=False, targeted=True),
        WorstCase([FGSM(0.1), Square(0.2, 10)]),
        Darken(0.1),
        pytest.param(APGD(0.5, 10, "l2"), marks=pytest.mark.slow),
        *(pytest.param(Triage(*ball), marks=pytest.mark.slow) for ball in [(0.15, "linf"), (0.5, "l2"), (1.5, "l1")]),
    ],
    ids=lambda attack: f"{type(attack).__name__}-{attack.norm}",
)
def test_an_attack_gives_the_same_inputs(model, split, attack):
    attack.sizes, x = [], X.clone()
    whole = attack(model, x, Y)
    split()
    torch.testing.assert_close(attack(model, x, Y), whole)
    assert x.equal(X)
    assert not whole.equal(X)
    assert takes_slabs(attack) != isinstance(attack, Darken)


def test_a_series_names_the_same_attacks(model, split):
    series = WorstCase([FGSM(0.1), PGD(0.2, 4)])
    metric = AdversarialAccuracy(lambda *batch: series.run(*batch).inputs)
    whole, accuracy = series.run(model, X, Y), metric(model, X, Y)
    split()
    parts = series.run(model, X, Y)
    assert (parts.broken_by, parts.attacks, metric(model, X, Y)) == (whole.broken_by, whole.attacks, accuracy)
    assert len(set(whole.broken_by)) > 1
    torch.testing.assert_close(parts.inputs, whole.inputs)


def test_a_curve_is_the_same(model, split):
    curve = AccuracyCurve(PGD(0.1, 4), [0, 0.1, 0.2])
    whole = curve(model, X, Y)
    split()
    assert curve(model, X, Y) == whole
    assert whole["eps_0"] > whole["eps_0.2"]


def test_a_dead_gradient_in_one_slab_is_reported_for_its_samples(split):
    x = torch.full((9, 1), 0.8).index_fill(0, torch.tensor([7]), 0.2)
    probed, y = ProbedModel(lambda x: (x - 0.5).relu() + 2, x), torch.ones(9, dtype=torch.long)
    split(x)
    assert run_attack(PGD(0.1, 2), probed, x, y).stuck.nonzero().tolist() == [[7]]


def test_a_mask_that_only_some_slabs_have_is_kept(model, split):
    class Unsure(PGD):
        def _search(self, probed, x, y):
            return Outcome(x, undecided=torch.ones(3, dtype=torch.bool) if len(x) == 3 else None)

    split()
    outcome = run_attack(Unsure(0.1), ProbedModel(model, X), X, Y)
    assert (outcome.undecided.tolist(), outcome.stuck) == ([True] * 3 + [False] * 8, None)


@pytest.mark.slow
def test_an_audit_has_the_same_outcomes(model, split):
    def report():
        return audit(model, [(X, Y)], 0.15, search=BoxSearch(50), progress=False).to_dict()

    whole = report()
    split()
    assert outcomes_of(report()) == outcomes_of(whole)


@pytest.mark.parametrize("name", ["a required input", pytest.param("sorted samples", marks=pytest.mark.slow)])
def test_a_steps_other_inputs_stay_with_their_samples(split, name):
    module, *columns = WITH_A_LOSS[name]()
    split(columns[0], 14)
    assert audited(module, batches(*columns, size=40)) == (1.0, 0.8)
    assert monitored(module, batches(*columns, size=40)) == (1.0, 0.8)
    module.seen.clear()
    torch.testing.assert_close(trained_on(module, batches(*columns, size=40))[0], MOVED)


def test_a_users_attack_sees_the_whole_batch(model, split):
    own, sizes, y = Darken(0.01), [], model(X).argmax(dim=1)
    own.sizes = sizes
    split()
    for attack in (own, lambda model, x, y: own.perturb(model, x, y)):
        AdversarialAccuracy(attack).update(model, X, y)
        WorstCase([attack, FGSM(0.01)]).run(model, X, y)
    Transfer(own, model)(model, X, y)
    assert sizes == [len(X)] * 5


def test_so_does_an_audits_extra_attack(split):
    sizes, x = [], torch.full((9, 1), 0.9)
    split(x)
    extra = lambda model, x, y: sizes.append(len(x)) or x  # noqa: E731
    batch = x, torch.ones(9, dtype=torch.long)
    audit(lambda x: 5 * x - 2, [batch], 0.1, extra_attacks=[extra], skip=OPTIONAL_SECTIONS, progress=False)
    assert sizes == [9]


def test_unless_its_activations_would_not_fit(monkeypatch):
    sizes, wide = [], nn.Sequential(nn.Linear(1, 10_000), nn.Tanh(), nn.Linear(10_000, 1))
    monkeypatch.setattr("lightning_robust.audit._batch_size._CPU_BYTES", 250_000)  # a sample has twice 40,000
    extra = lambda model, x, y: sizes.append(len(x)) or x  # noqa: E731
    batch = torch.full((9, 1), 0.9), torch.ones(9, dtype=torch.long)
    brief = {"skip": OPTIONAL_SECTIONS, "progress": False}
    audit(lambda x: 5 + wide(x), [batch], 0.1, attacks=[extra], **brief)
    assert sizes == [3, 3, 3]

    class Sizes(RobustnessMetric):
        def measure(self, model, x, y):
            return torch.full_like(y, len(x))

    report = audit(lambda x: 5 + wide(x), [batch], 0.1, metrics=[Sizes()], attacks=[FGSM(0.1)], **brief)
    assert report.extra_metrics == {"Sizes": 3}


def test_an_audit_finishes_each_slab_before_the_next_and_shows_the_time_left(model, split, monkeypatch):
    shown = []
    monkeypatch.setattr("tqdm.std.tqdm.update", lambda bar, n: (setattr(bar, "n", bar.n + n), shown.append(str(bar))))
    split()
    audit(model, loader(11, 11), 0.15, skip=OPTIONAL_SECTIONS[1:])
    sections = [name for name, _ in itertools.groupby(line.rpartition(" ")[2] for line in shown)]
    assert [name for name in sections if name in ("attacks", "curve")] == ["attacks", "curve"] * 3
    assert re.search(r"\d\d:\d\d left", shown[len(shown) // 2])


def test_a_model_that_mixes_its_samples_gets_them_all(model, split):
    mixing, attack = Function(model, lambda net, x: net(x - x.mean(dim=0) + 0.5)), PGD(0.1, 2)
    with pytest.warns(RobustnessWarning, match="batch"):
        whole = attack(mixing, X, Y)
    split()
    with pytest.warns(RobustnessWarning, match="batch"):
        assert attack(mixing, X, Y).equal(whole)


@pytest.mark.parametrize("in_inference_mode", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_an_audit_leaves_the_batch_alone_if_the_model_works_in_place(in_inference_mode):
    with torch.inference_mode(in_inference_mode):
        x, y = torch.tensor([[0.9, 0.1], [0.55, 0.45]]), torch.tensor([0, 0])
        report = audit(lambda x: x.mul_(5).softmax(dim=1), [(x, y)], 0.1, skip=OPTIONAL_SECTIONS, progress=False)
    assert report.robust_accuracy == 0.5
    assert x.equal(torch.tensor([[0.9, 0.1], [0.55, 0.45]]))


def test_progress_rises_through_the_slabs(model, split):
    shares = []
    split()
    with listen_to_progress(shares.append):
        PGD(0.1, 2, early_stop=False)(model, X, Y)
    assert sorted(set(shares)) == pytest.approx([sixth / 6 for sixth in range(7)])
    assert shares == sorted(shares)


def test_a_bad_label_in_the_last_slab_fails_before_any_step(model, split):
    shares = []
    split()
    with listen_to_progress(shares.append), pytest.raises(ValueError, match="out of range"):
        PGD(0.1)(model, X, torch.cat([Y[:-1], torch.tensor([99])]))
    assert shares == []


def test_random_numbers_are_the_same(split):
    seeds = torch.arange(len(X)).unsqueeze(1)
    whole = uniform_per_sample(X, 17, seeds)
    split()
    assert uniform_per_sample(X, 17, seeds).equal(whole)


@pytest.mark.parametrize("row", [0, 5, 10])
def test_checks_see_every_slab(split, row):
    def with_entry(value, x=X):
        return x.index_put(tuple(torch.tensor([place]) for place in (row, 0, 0, 0)), torch.tensor(value))

    split()
    for value, message in ((math.nan, "NaN"), (-math.inf, "NaN"), (2.5, "outside"), (-2.5, "outside")):
        with pytest.raises(ValueError, match=message):
            NORMALISED.check(with_entry(value))
    threat = ThreatModel(0.1, "linf", InputSpace())
    assert threat.overstep(X, X) is None
    assert threat.overstep(with_entry(0.25), with_entry(0.5)) == "moved an input by 0.25"
    levels, in_bytes = (255 * X).round(), PGD(8 / 255, space=InputSpace((0, 255)))
    with pytest.raises(ValueError, match="one grey level"):
        check_for_evaluation(in_bytes, levels)
    check_for_evaluation(in_bytes, with_entry(100.5, levels))
    with pytest.raises(ValueError, match="plain pixels"):
        NORMALISED.check(levels / 255)
    NORMALISED.check(with_entry(100.5, levels) / 255)


def test_rounding_is_judged_by_the_mean_of_the_whole_batch(split):
    x, step = torch.tensor([[1.0], [1.0], [4.0]]), torch.finfo(torch.float32).eps
    split(x, 2)
    lost = [ThreatModel(4 * step * size, "linf", InputSpace(None)).is_lost_in_rounding(x) for size in (1.9, 2.1)]
    assert lost == [True, False]


@pytest.mark.slow
@pytest.mark.parametrize("attack", [PGD(0.5, 2, norm="l2", space=NORMALISED), PGD(0.01, 2)], ids=["l2", "linf"])
def test_the_tensors_of_an_evaluation_come_to_a_few_batches(split, attack):
    x = attack.space.from_pixels(torch.rand(48, 3, 32, 32))
    model, y = nn.Sequential(nn.AvgPool2d(16), nn.Flatten(), nn.Linear(12, 3)), torch.zeros(48, dtype=torch.long)
    nn.init.constant_(model[-1].bias[:1], 5)

    def batches_held():
        works = lambda: attack(model, x, y), lambda: AdversarialAccuracy(attack).update(model, x, y)
        return [peak_bytes(work) / x.nbytes for work in works]

    assert min(batches_held()) > 8
    split(x)
    assert max(batches_held()) < 3
