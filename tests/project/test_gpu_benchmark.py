"""That the GPU benchmark runs on a CPU, keeps to its time, and times peers that do the same work."""

import dataclasses
import logging
import re
import time

import pytest
import torch

from benchmarks.gpu import __main__ as benchmark
from benchmarks.gpu import attacks, by_hand
from benchmarks.gpu.measuring import Comparison, Timing, compare
from benchmarks.gpu.subject import FULL, TINY
from lightning_robust.ensembles import adveoap_loss
from tests.support import samples, small_cnn, true_norm

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def _without_a_gpu(monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    caplog.set_level(logging.INFO, "lightning.pytorch")  # which puts back the level that the benchmark changes


def test_every_comparison_runs_at_a_tiny_size(monkeypatch, capsys, torchattacks):
    monkeypatch.setattr(attacks, "VARIANTS", {"default": attacks.VARIANTS["default"]})
    monkeypatch.setattr("benchmarks.gpu.training.VARIANTS", {"both": ({"precision": "bfloat16"}, torch.channels_last)})
    status = benchmark.main(["--rounds=0"])
    printed = capsys.readouterr().out
    assert status == 0, printed
    first, *tables, last = printed.strip().split("\n\n")
    assert first.splitlines()[0] == last == benchmark.NO_GPU
    assert len(tables) == len(benchmark.COMPARISONS)
    assert all(re.search(r"\d\.\d\dx", row) for table in tables for row in table.splitlines()[2:])
    assert sum("torchattacks" in table for table in tables) == 5
    clean, robust = (float(share) for share in re.findall(r"([\d.]+)%", tables[-1])[:2])
    assert 0 < robust < clean


@pytest.mark.slow
def test_every_variant_runs_without_torchattacks(monkeypatch, capsys):
    monkeypatch.setattr(attacks, "torchattacks", None)
    assert benchmark.main(["--rounds=1"]) == 0
    printed = capsys.readouterr().out
    assert printed.count("torchattacks") == 1
    assert printed.count("tuned=False") == 5


@pytest.mark.slow
def test_a_resnet_that_is_far_too_slow_is_cut_off(capsys):
    assert benchmark.run(dataclasses.replace(FULL, batch=8), CPU, seconds=3, rounds=5)
    assert capsys.readouterr().out.count("out of time") >= len(benchmark.COMPARISONS)


def test_ratios_leave_out_the_warm_up():
    ours, theirs = iter([9.0, 1.0, 2.0]), iter([1.0, 3.0, 2.0])
    comparison = Comparison("", {"ours": lambda: Timing(next(ours))}, {"peer": lambda: Timing(next(theirs))})
    assert re.search(r"ours +1500\.0 .* 2\.00x \(1\.00 to 3\.00\)", compare(comparison, CPU, 600, rounds=2))


def test_a_variant_is_compared_with_the_peer_in_that_variant():
    peers = {"peer": lambda: Timing(8.0), "peer, bfloat16": lambda: Timing(3.0)}
    report = compare(Comparison("", {"bfloat16": lambda: Timing(1.0)}, peers), CPU, 600, rounds=1)
    assert re.findall(r"([\d.]+)x", report.splitlines()[2]) == ["3.00"]


def test_a_run_that_never_ends_gets_no_figure():
    report = compare(Comparison("", {}, {"endless": lambda: time.sleep(600)}), CPU, 0.01, rounds=2)
    assert re.search(r"endless +out of time", report)


def test_the_loss_by_hand_is_that_of_adveoap():
    members, (x, y) = [small_cnn() for _ in range(2)], samples(16)
    expected = adveoap_loss(torch.stack([member(x) for member in members]), y)
    assert by_hand.adveoap_term(members, lambda _, x, y: x, x, y).item() == pytest.approx(expected.item(), abs=1e-2)


def test_rescaling_by_hand_reaches_the_limit():
    members = [TINY.build() for _ in range(2)]
    vectors = by_hand.TopVectors(members, torch.rand(2, 3, 4, 4))
    members[0][0].weight.data *= 5
    for _ in range(50):
        vectors.constrain()
    assert true_norm(members[0][0], (3, 4, 4)) == pytest.approx(1, abs=0.02)
