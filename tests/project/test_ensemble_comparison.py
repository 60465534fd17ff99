"""That the comparison runs every method, reports, and goes on where it stopped, on a few digits."""

import dataclasses
import sys

import pytest

from benchmarks import ensemble_comparison as comparison
from benchmarks import ensemble_training as training
from tests.support import assert_same, largest_gap, weights

pytestmark = pytest.mark.filterwarnings("ignore::lightning_robust.RobustnessWarning")

TINY = training.Training(data="digits", members=2, attack_steps=1, images=32, epochs=2, batch_size=16)


@pytest.fixture(autouse=True)
def _own_cache(monkeypatch, tmp_path):
    monkeypatch.setattr(training, "CACHE", tmp_path)


@pytest.mark.slow
def test_every_method_trains_the_same_members_to_weights_of_its_own():
    assert_same(*(weights(training.untrained(TINY, method, 0)) for method in ("plain", "AdvEOAP")))
    ends = [weights(training.trained(TINY, method, 0, "cpu")) for method in training.METHODS]
    assert all(largest_gap(one, other) > 1e-4 for index, one in enumerate(ends) for other in ends[:index])


def test_a_run_that_was_stopped_ends_like_an_unbroken_one(monkeypatch):
    expected = weights(training.trained(TINY, "LOTOS+DVERGE", 0, "cpu"))
    (training.folder_of(TINY) / "LOTOS+DVERGE-0.ckpt").unlink()
    save, epochs = training.SaveEachEpoch.on_train_epoch_end, []

    def save_and_stop(self, trainer, module):
        save(self, trainer, module)
        epochs.append(trainer.current_epoch)
        if len(epochs) == 1:
            raise InterruptedError

    monkeypatch.setattr(training.SaveEachEpoch, "on_train_epoch_end", save_and_stop)
    with pytest.raises(InterruptedError):
        training.trained(TINY, "LOTOS+DVERGE", 0, "cpu")
    for _ in range(2):
        assert_same(weights(training.trained(TINY, "LOTOS+DVERGE", 0, "cpu")), expected)
    assert epochs == [0, 1]


@pytest.mark.slow
def test_the_command_prints_its_tables_and_measures_nothing_twice(monkeypatch, capsys):
    options = "--data digits --members 2 --images 512 --epochs 1 --batch-size 32 --lr 0.02 --test-images 40 "
    options += "--strong-images 40 --strong-steps 1 --queries 2 --workers 1 --timed-batches 1 --seeds 0 1 --methods ADP"
    monkeypatch.setattr(sys, "argv", ["comparison", *options.split()])
    tables = []
    for _ in range(2):
        comparison.main()
        tables.append([line for line in capsys.readouterr().out.splitlines() if line.startswith("| ADP")])
        monkeypatch.setattr(comparison, "measure", lambda *_: pytest.fail("It measured again."))
    assert tables[0][0] == tables[1][0]
    clean, pgd, _, worst, black_box, _ = (float(cell.split(" ± ")[0]) for cell in tables[0][0].split("|")[2:-1])
    assert worst <= pgd <= black_box <= clean
    assert pgd < clean
    members, gradient, cross, ensemble, *_ = (float(cell.split(" ± ")[0]) for cell in tables[0][1].split("|")[2:-1])
    assert ensemble == pytest.approx(members - gradient - cross, abs=0.021)


@pytest.mark.slow
def test_the_options_for_the_papers_scale_train():
    setup = dataclasses.replace(TINY, architecture="resnet20", augment=True, optimizer="sgd", images=16, epochs=1)
    trained, untrained = training.trained(setup, "AdvEOAP", 0, "cpu"), training.untrained(setup, "AdvEOAP", 0)
    assert largest_gap(weights(trained), weights(untrained)) > 1e-4
