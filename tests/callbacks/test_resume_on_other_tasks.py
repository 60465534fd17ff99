"""A resumed run ends like an unbroken one, also where the task or the loss is read from the step."""

import pytest
import torch
from torch.nn import functional as F

from lightning_robust.attacks import PGD
from lightning_robust.callbacks import LOTOS, AdvEOAP, AdversarialTraining, FastAdversarialTraining, SpectralClip
from tests.callbacks.other_tasks import CASES, MAIN_CASES, Pair
from tests.support import assert_same, make_trainer, weights

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:Predictions have collapsed")]

STEPS = {name: CASES[name] for name in MAIN_CASES} | {
    "a loss of its own": CASES["a vector"]._replace(loss=lambda z, y: F.mse_loss(z, y) + F.l1_loss(z, y))
}
METHODS = {
    "PGD": lambda: AdversarialTraining(PGD(0.05, 2), warmup_epochs=2),
    "fast": lambda: FastAdversarialTraining(0.05),
    "AdvEOAP": lambda: AdvEOAP(PGD(0.05, 2)),
    "LOTOS": LOTOS,
    "SpectralClip": SpectralClip,
}


@pytest.mark.parametrize("name", STEPS)
@pytest.mark.parametrize("method", METHODS)
def test_same_weights_and_state(method, name):
    def train(epochs, checkpoint=None):
        module, trainer = Pair(STEPS[name]), make_trainer(METHODS[method](), max_epochs=epochs)
        torch.manual_seed(epochs + (checkpoint is None))  # the global random state is not in a checkpoint
        trainer.fit(module, STEPS[name].loader(), ckpt_path=checkpoint)
        return trainer, (weights(module), [callback.state_dict() for callback in trainer.callbacks])

    train(1)[0].save_checkpoint("stopped.ckpt")
    assert_same(train(2, "stopped.ckpt")[1], train(2)[1])
