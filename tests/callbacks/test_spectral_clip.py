"""SpectralClip in a Trainer, judged by a dense SVD."""

import lightning.pytorch as pl
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from lightning_robust.callbacks import LOTOS, SpectralClip
from lightning_robust.data import DigitsDataModule
from lightning_robust.modules import Classifier, EnsembleClassifier
from tests.support import Plain, assert_same, loader, make_trainer, samples, true_norm, weights

SHAPES = {0: (1, 8, 8), 3: (6, 8, 8), 6: (8 * 16,)}


def digits_net():
    return nn.Sequential(
        *(nn.Conv2d(1, 6, 3, padding=1, padding_mode="reflect"), nn.BatchNorm2d(6), nn.ReLU()),
        *(nn.Conv2d(6, 8, 3, stride=2, padding=1), nn.ReLU(), nn.Flatten(), nn.Linear(8 * 16, 10)),
    )


def norms(net):
    return [true_norm(net[index], shape) for index, shape in SHAPES.items()]


def largest_norm(module):
    return max(max(true_norm(net[0], (1, 4, 4)), true_norm(net[4], (64,))) for net in module.nets)


@pytest.mark.slow
@pytest.mark.parametrize("limit", [0.7, 2.0])
@pytest.mark.parametrize("length", [{"max_epochs": 3}, {"max_epochs": -1, "max_steps": 27}])
@pytest.mark.parametrize("method", [SpectralClip, lambda limit: LOTOS(mal=0.3, max_norm=limit)])
def test_the_true_norm_holds_after_training_and_in_the_checkpoint(method, length, limit):
    module = EnsembleClassifier([digits_net(), digits_net()], lr=0.03)
    saver = pl.callbacks.ModelCheckpoint()
    make_trainer(saver, method(limit), limit_val_batches=0, **length).fit(module, DigitsDataModule())
    assert_same(torch.load(saver.best_model_path, weights_only=True)["state_dict"], weights(module))
    for net in module.members:
        assert 0.9 * limit < max(norms(net)) <= 1.01 * limit


def test_without_clipping_those_norms_exceed_both_limits():
    module = Classifier(digits_net(), lr=0.03)
    make_trainer(limit_val_batches=0, max_epochs=3).fit(module, DigitsDataModule())
    assert min(norms(module.model)) > 2.5


def test_validation_within_an_epoch_sees_clipped_weights():
    seen = []

    class Records(Plain):
        def validation_step(self, batch, batch_idx):
            seen.append(largest_norm(self))

    trainer = make_trainer(SpectralClip(0.3), val_check_interval=3, num_sanity_val_steps=0)
    trainer.fit(Records(), loader(), loader(8))
    assert seen == pytest.approx([0.3, 0.3], rel=0.01)


def test_full_clips_come_on_schedule_and_the_log_follows_the_norms():
    history = []

    class Records(Plain):
        def on_train_batch_end(self, *_):
            logged = self.trainer.callback_metrics["train/spectral/norm_estimate/max"]
            history.append((largest_norm(self), logged.item()))

    clip = SpectralClip(0.3, every_n_steps=4, log_layers=True)
    trainer = make_trainer(clip)
    trainer.fit(Records(), loader(80))
    assert [step for step, (true, _) in enumerate(history, start=1) if true < 0.303] == [1, 4, 8, 10]
    assert all(logged == pytest.approx(true, rel=0.3) for true, logged in history)
    assert list(clip.norm_estimates) == ["nets.0.0", "nets.0.4", "nets.1.0", "nets.1.4"]
    for name, value in clip.norm_estimates.items():
        assert trainer.callback_metrics[f"train/spectral/norm_estimate/layer/{name}"] == value


@pytest.mark.slow
def test_between_full_clips_the_convolutions_stay_near_the_limit():
    history = []

    class Records(Classifier):
        def on_train_batch_end(self, *_):
            history.append(max(norms(self.model)[:2]))

    for callbacks in ([SpectralClip(1, layers="Conv2d")], []):
        make_trainer(*callbacks).fit(Records(digits_net(), lr=0.003), DigitsDataModule(batch_size=16))
    clipped, free = history[:81], history[81:]
    assert 1.005 < max(clipped) < 1.2 < 2 < max(free)


@pytest.mark.parametrize("batch_norm", [None, "alone", "paired"])
def test_batch_norm(batch_norm):
    module = Classifier(digits_net(), lr=0.03)
    make_trainer(SpectralClip(1, batch_norm=batch_norm), max_epochs=3).fit(module, DigitsDataModule())
    alone, together = true_norm(module.model[1], (6, 1, 1)), true_norm(module.model[:2], (1, 8, 8))
    assert (alone <= 1.01) == (batch_norm == "alone")
    assert (together <= 1.01) == (batch_norm is not None)


@pytest.mark.slow
@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    "averager",
    [lambda: pl.callbacks.EMAWeightAveraging(decay=0.9), lambda: pl.callbacks.StochasticWeightAveraging(0.05, 1)],
)
def test_the_limit_holds_for_averaged_weights(averager, order):
    module, callbacks = Classifier(digits_net(), lr=0.05), [SpectralClip(1, batch_norm="paired"), averager()]
    make_trainer(*callbacks[::order], max_epochs=3).fit(module, DigitsDataModule())
    assert 0.9 < max(*norms(module.model), true_norm(module.model[:2], (1, 8, 8))) <= 1.01
    assert "on_train_end" not in vars(module)


def test_only_chosen_layers_that_are_trained_change():
    class TrainsOne(Plain):
        def configure_optimizers(self):
            return torch.optim.SGD(self.nets[0].parameters(), lr=0)

    module = TrainsOne()
    before = weights(module)
    make_trainer(SpectralClip(0.1, layers="Conv2d")).fit(module, loader())
    changed = [name for name, value in module.named_parameters() if not torch.equal(value, before[name])]
    assert changed == ["nets.0.0.weight"]


def test_an_ensemble_without_a_forward():
    class NoForward(Plain):
        forward = pl.LightningModule.forward

        def training_step(self, batch, batch_idx):
            return sum(nn.functional.cross_entropy(net(batch[0]), batch[1]) for net in self.nets)

    module = NoForward()
    make_trainer(SpectralClip(0.3)).fit(module, loader())
    assert largest_norm(module) == pytest.approx(0.3, rel=0.01)


def test_with_lotos_both_limits_hold_in_either_order():
    results = []
    for order in (1, -1):
        module = Plain()
        callbacks = [LOTOS(mal=0.1, max_norm=0.6, every_n_steps=2), SpectralClip(0.3, layers="Linear", every_n_steps=2)]
        make_trainer(*callbacks[::order], max_steps=5).fit(module, loader())
        assert true_norm(module.nets[0][4], (64,)) <= 0.303 < largest_norm(module) <= 0.606
        results.append(weights(module))
    assert_same(*results)


@pytest.mark.parametrize("resumes", [False, True])
def test_the_limit_holds_at_the_largest_input_so_far(resumes):
    def fit(batches, epochs, checkpoint=None):
        convolution = nn.Conv2d(1, 4, 3)
        nn.init.ones_(convolution.weight)  # its norm grows by half from 4x4 to 8x8
        module = Classifier(nn.Sequential(convolution, nn.AdaptiveAvgPool2d(1), nn.Flatten()))
        trainer = make_trainer(SpectralClip(1, push_up=True), max_epochs=epochs)
        trainer.fit(module, DataLoader(batches, None), ckpt_path=checkpoint)
        trainer.save_checkpoint("run.ckpt")
        return true_norm(convolution, (1, 8, 8))

    x, y = samples(4)
    norm = fit([(x, y), (x.repeat(1, 1, 2, 2), y), (x, y)], 1)
    assert (fit([(x, y)], 2, "run.ckpt") if resumes else norm) == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_norm": 0}, "above 0"),
        ({"max_norm": None}, "must be a number"),
        ({"every_n_steps": 0}, "at least 1"),
        ({"batch_norm": True}, "'alone', 'paired'"),
        ({"layers": []}, "dotted paths, class names or positions"),
        ({"layers": "Conv3d"}, "matches no layer.*nets.0.0"),
    ],
)
def test_bad_settings_fail_before_the_first_step(settings, message):
    module = Plain()
    with pytest.raises((ValueError, TypeError), match=message):
        make_trainer(SpectralClip(**settings)).fit(module, loader())
    assert_same(weights(module), weights(Plain()))
