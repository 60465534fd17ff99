"""What adversarial training watches for, and what a user's callback sees, on steps that are no classifier's."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from lightning_robust import RobustnessWarning
from lightning_robust.attacks import FGSM, PGD
from lightning_robust.callbacks import AdversarialTraining, FastAdversarialTraining, TrainingCallback
from lightning_robust.tasks import Regression, Segmentation
from tests.callbacks.other_tasks import CASES, LABELS, MAIN_CASES, MASKS, VALUES, Case, Single, X
from tests.callbacks.test_own_loss import Detector, scenes
from tests.support import assert_same, make_trainer, weights

slow = pytest.mark.slow
barely_trained = pytest.mark.filterwarnings("ignore:Predictions have collapsed")
EPS = 0.02


def linear(outputs):
    return nn.Sequential(nn.Flatten(), nn.Linear(32, outputs))


def logged(module, data, callback=None, **settings):
    (trainer := make_trainer(callback or FastAdversarialTraining(EPS), **settings)).fit(module, data)
    return {key.rpartition("/")[2]: value.item() for key, value in trainer.callback_metrics.items()}


def test_the_watch_finds_the_exact_pixel_accuracy_of_a_linear_segmenter():
    def loss(z, y):
        return F.cross_entropy(z, y, ignore_index=255)

    masks = MASKS.where(MASKS != 2, 1)
    module = Single(case := Case(lambda: nn.Conv2d(2, 2, 1), masks, loss, None), lr=0)
    module.net.weight.data[:, :, 0, 0], module.net.bias.data = torch.tensor([[0, 0], [3, 0.5]]), torch.tensor([1.25, 0])
    margins = module(X).diff(dim=1)[:, 0] * (2 * masks - 1) - 3.5 * EPS
    exact = torch.stack([(m[y != 255] > 0).float().mean() for m, y in zip(margins, masks, strict=True)]).nanmean()
    found = logged(module, case.loader())
    assert found["one_step_accuracy"] == found["multi_step_accuracy"] == pytest.approx(exact.item())
    assert 0.5 < exact < 0.95


def test_and_the_exact_losses_of_a_linear_regressor():
    module = Single(case := CASES["one output"]._replace(net=lambda: linear(1)), lr=0)
    errors = (module(X)[:, 0] - case.y).abs()
    found, worst = logged(module, case.loader()), (errors + EPS * module.net[1].weight.abs().sum()).square().mean()
    assert found["clean_loss"] == pytest.approx(errors.square().mean().item())
    assert [found["one_step_loss"], found["multi_step_loss"]] == pytest.approx(2 * [worst.item()], rel=1e-5)


@slow
def test_and_the_losses_of_a_step_with_a_loss_of_its_own():
    def loss(z, y):
        return F.l1_loss(z, y) + F.mse_loss(z, y)

    module, x = Single(case := CASES["a vector"]._replace(loss=loss), lr=0), X.clone().requires_grad_()
    moved = x + EPS * torch.autograd.grad(loss(module(x), VALUES), x)[0].sign()
    found = logged(module, case.loader())
    expected = [loss(module(inputs), VALUES).item() for inputs in (X, moved)]
    assert [found["clean_loss"], found["one_step_loss"]] == pytest.approx(expected)
    assert found["multi_step_loss"] >= found["one_step_loss"]


@slow
def test_a_detector_is_watched_and_its_checkpoint_holds_no_second_weights():
    class Seeded(Detector):
        def loss(self, images, targets):
            torch.manual_seed(0)
            return super().loss(images, targets)

    module, loader, callback = Seeded(), scenes(3), FastAdversarialTraining(0.05)
    found = logged(module, loader, callback, limit_val_batches=0, max_epochs=2)
    images, targets = next(iter(loader))
    clean = module.loss(leaves := [image.clone().requires_grad_() for image in images], targets)
    moved = [x + 0.05 * gradient.sign() for x, gradient in zip(images, torch.autograd.grad(clean, leaves), strict=True)]
    # The loss jumps where other proposals are chosen, so a step need not raise it.
    expected = [clean.item(), module.loss(moved, targets).item()]
    assert [found["clean_loss"], found["one_step_loss"]] == pytest.approx(expected, rel=1e-5)
    assert found["multi_step_loss"] >= found["one_step_loss"]
    assert callback.state_dict()["sound"]["weights"] is None


GRID = (4 * X).round().clamp(1, 3) / 4


class Collapses(Single):
    """It reads each target off an input. From step 4 on, `gain` turns the gradient on the data's grid around."""

    def __init__(self, case, read):
        super().__init__(case._replace(net=lambda: nn.Conv2d(2, 1, 1, bias=False)), lr=1e-4)
        self.net.weight.data[:, :, 0, 0], self.read = torch.tensor([[8.0, 0.0]]), read
        self.register_buffer("gain", torch.tensor(0.0))

    def forward(self, x):
        move = torch.sin(8 * torch.pi * x) / (8 * torch.pi)
        return self.read(self.net(x + self.gain * (move - 2e-4 * torch.tanh(move / 1e-4))) - 3)

    def on_before_optimizer_step(self, optimizer):
        self.gain.fill_(20 * (self.global_step >= 3))


@slow
@pytest.mark.parametrize(("name", "read"), [("one map", lambda z: z), ("labels", lambda z: z[:, 0, 0])])
def test_a_collapse_on_pixels_or_labels_stops_the_run(name, read):
    module, callback = Collapses(CASES[name], read), FastAdversarialTraining(EPS)
    data = DataLoader(TensorDataset(GRID, (module(GRID) > 0).float()), 8)
    with pytest.warns(RobustnessWarning, match="at step 4: on 16 training samples the accuracy is 100% under FGSM"):
        (trainer := make_trainer(callback, max_epochs=5)).fit(module, data)
    assert (callback.collapsed_at, trainer.global_step, module.gain) == (4, 4, 0)


@slow
def test_one_on_real_targets_warns_once():
    module, callback = Collapses(CASES["a vector"], lambda z: z[:, 0, 0]), FastAdversarialTraining(EPS)
    data = DataLoader(TensorDataset(GRID, module(GRID).detach() + 5), 8)
    with pytest.warns(RobustnessWarning, match="at step 4.*under FGSM.*Training goes on") as caught:
        (trainer := make_trainer(callback, max_epochs=3)).fit(module, data)
    assert sum(warning.category is RobustnessWarning for warning in caught) == 1
    assert (callback.collapsed_at, trainer.global_step) == (4, 6)


@slow
@barely_trained
@pytest.mark.parametrize("name", MAIN_CASES)
def test_checks_change_nothing_and_a_run_resumes(name):
    def run(epochs, checkpoint=None, **settings):
        trainer = make_trainer(FastAdversarialTraining(EPS, **settings), max_epochs=epochs)
        trainer.fit(module := Single(CASES[name]), CASES[name].loader(), ckpt_path=checkpoint)
        trainer.save_checkpoint(f"{epochs}.ckpt")
        return weights(module)

    run(1)
    assert_same(run(2, "1.ckpt"), run(2, check_every_n_steps=1))


def test_a_task_that_is_given_takes_the_place_of_the_steps():
    class Records(Single):
        def training_step(self, batch, batch_idx):
            self.inputs = batch[0] if self.training and not batch[0].requires_grad else None
            return super().training_step(batch, batch_idx)

    module, x = Records(case := CASES["a vector"], lr=0), X.clone().requires_grad_()
    make_trainer(FastAdversarialTraining(EPS, noise=0, task=Regression("squared"))).fit(module, case.loader(16))
    assert_same(module.inputs, X + EPS * torch.autograd.grad(F.mse_loss(module(x), VALUES), x)[0].sign(), atol=1e-6)
    with pytest.raises(TypeError, match="instance of a Task"):
        FastAdversarialTraining(EPS, task=Segmentation)


@pytest.mark.parametrize("name", ["masks", *(pytest.param(name, marks=slow) for name in ("one map", "labels"))])
def test_a_model_that_predicts_only_background_gets_a_warning(name):
    module = Single(case := CASES[name], lr=0)
    module.net[-1].bias.data[0 if name == "masks" else slice(None)] = 50 if name == "masks" else -50
    with pytest.warns(RobustnessWarning, match="collapsed to one class"):
        assert logged(module, case.loader(), AdversarialTraining(FGSM(EPS)))["top_class_share"] == 1


@slow
@pytest.mark.filterwarnings("ignore:For some samples the input gradients")
@pytest.mark.parametrize("finds_them", [True, False])
def test_rare_labels_are_no_collapse_unless_they_are_missed(finds_them, recwarn):
    module = Single(case := CASES["labels"]._replace(net=lambda: linear(400)), lr=0)
    module.net[1].bias.data.fill_(-9)
    module.net[1].bias.data[:2] = 9 if finds_them else -9
    y = torch.zeros(len(LABELS), 400).index_fill(1, torch.arange(2), 1)
    assert logged(module, case._replace(y=y).loader(), AdversarialTraining(FGSM(EPS)))["top_class_share"] > 0.99
    assert any("collapsed" in str(warning.message) for warning in recwarn) != finds_them


@slow
@barely_trained
@pytest.mark.parametrize("name", MAIN_CASES)
def test_a_users_callback_gets_the_targets_and_its_attacks_the_task(name):
    class Attacks(TrainingCallback):
        def change_batch(self, step):
            assert_same((step.x, step.y.reshape_as(case.y)), (X, case.y))
            return step.with_inputs(PGD(0.1, 2).for_training(0, 0)(step.model, step.x, step.y))

    case, results = CASES[name], []
    for callback in (Attacks(), AdversarialTraining(PGD(0.1, 2))):
        make_trainer(callback).fit(module := Single(case), case.loader(16))
        results.append(weights(module))
    assert_same(*results)


@slow
def test_it_can_change_a_detectors_images_and_is_told_that_there_are_no_scores():
    class Darkens(TrainingCallback):
        def change_batch(self, step):
            assert step.x.shape == (3, 3, 28, 30)
            with pytest.raises(ValueError, match=r"^Darkens needs scores and labels"):
                step.model(step.x)
            return step.with_inputs(step.x / 2)

    make_trainer(Darkens(), limit_val_batches=0).fit(module := Detector(), data := scenes(3))
    assert_same(module.seen, [tuple(image / 2 for image in next(iter(data))[0])])
