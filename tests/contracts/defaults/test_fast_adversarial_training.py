"""Works by default: fast training raises accuracy under a multi-step attack."""

from lightning_robust.attacks import PGD
from lightning_robust.callbacks import FastAdversarialTraining
from lightning_robust.metrics import AdversarialAccuracy
from tests.contracts.defaults.ordinary import OneNet, measured, plainly_trained, shows_default, trained


@shows_default(FastAdversarialTraining)
def test_it_raises_accuracy_under_pgd():
    callback = FastAdversarialTraining(0.15)
    models = trained(OneNet, callback), plainly_trained(OneNet)
    with_it, without = (measured(AdversarialAccuracy(PGD(0.15, steps=10)), model) for model in models)
    assert with_it > without + 0.15
    assert callback.collapsed_at is None
