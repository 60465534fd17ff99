"""Each callback that moves inputs, on a table with bounds and a radius for each feature, and a mask."""

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from lightning_robust import InputSpace
from lightning_robust.attacks import FGSM, PGD
from lightning_robust.callbacks import (
    ADP,
    DVERGE,
    IGAT,
    TRADES,
    TRS,
    AdvEOAP,
    AdversarialTraining,
    FastAdversarialTraining,
)
from lightning_robust.ensembles import diversity_decomposition
from tests.support import assert_same, make_trainer, weights

slow = pytest.mark.slow
pytestmark = pytest.mark.filterwarnings("ignore:Predictions have collapsed")

LOW, HIGH = torch.tensor([18.0, -1, 0, 0, 0]), torch.tensor([90.0, 1, 1000, 1, 5])
EPS, MASK = torch.tensor([2.0, 0.05, 300, 0.1, 0]), [True, True, True, False, True]
SPACE, REACH = InputSpace((LOW, HIGH), mask=MASK), EPS * torch.tensor(MASK)
X = LOW + (HIGH - LOW) * torch.rand(8, 5, generator=torch.Generator().manual_seed(0))
Y = torch.arange(8) % 3


class Member(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 3))

    def forward(self, x):
        return self.net((x - LOW) / (HIGH - LOW))


class Table(pl.LightningModule):
    def __init__(self, lr=0.1):
        super().__init__()
        torch.manual_seed(1)
        self.nets, self.lr = nn.ModuleList([Member(), Member()]), lr

    def forward(self, x):
        return torch.stack([net(x) for net in self.nets]).mean(dim=0)

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.lr)


def rows(repeats=1):
    return DataLoader(TensorDataset(X.repeat(repeats, 1), Y.repeat(repeats)), 8)


def trained_moves(module):
    """It keeps only the inputs of passes in train mode."""
    moves = []
    module.nets[0].register_forward_pre_hook(
        lambda net, args: moves.append(args[0].detach() - X) if net.training else None
    )
    return moves


BUILDERS = {
    "AdversarialTraining": lambda: AdversarialTraining(PGD(EPS, 3, space=SPACE)),
    "FastAdversarialTraining": lambda: FastAdversarialTraining(EPS.tolist(), noise=0, space=SPACE),
    "TRADES": lambda: TRADES(EPS.numpy(), steps=3, space=SPACE),
    "AdvEOAP": lambda: AdvEOAP(PGD(EPS, 3, space=SPACE)),
    "ADP": lambda: ADP(PGD(EPS, 3, space=SPACE)),
    "IGAT": lambda: IGAT(PGD(EPS, 3, space=SPACE)),
    "TRS": lambda: TRS(eps=EPS.numpy(), space=SPACE),
    "DVERGE": lambda: DVERGE(EPS, steps=2, space=SPACE),
}


@pytest.mark.parametrize("name", [n if n in ("TRS", "DVERGE") else pytest.param(n, marks=slow) for n in BUILDERS])
def test_it_trains_on_inputs_that_use_each_features_radius_and_no_more(name):
    moves = trained_moves(module := Table())
    make_trainer(BUILDERS[name]()).fit(module, rows())
    torch.testing.assert_close(torch.cat(moves).abs().amax(dim=0), REACH, rtol=1e-4, atol=0)
    assert all(((X + move >= LOW - 1e-4) & (X + move <= HIGH + 1e-4)).all() for move in moves)


def test_a_warm_up_scales_each_radius_and_logs_the_largest():
    moves, x = trained_moves(module := Table(lr=0)), X.clone().requires_grad_()
    trainer = make_trainer(AdversarialTraining(FGSM(EPS, space=SPACE), warmup_steps=4))
    trainer.fit(module, rows(2))
    signs = torch.autograd.grad(F.cross_entropy(module.eval()(x), Y), x)[0].sign()
    assert_same(moves[-2:], [(X + share * REACH * signs).clamp(LOW, HIGH) - X for share in (0.25, 0.5)], atol=1e-4)
    assert trainer.callback_metrics["train/adversarial/eps"] == 150


@slow
def test_so_does_that_of_trs():
    moves = trained_moves(module := Table())
    make_trainer(TRS(eps=EPS, start_eps=EPS / 2, warmup_epochs=1, space=SPACE)).fit(module, rows())
    torch.testing.assert_close(torch.cat(moves).abs().amax(dim=0), REACH / 2, rtol=1e-4, atol=0)


@slow
def test_fast_training_adds_noise_by_each_radius_and_resumes():
    def run(epochs, checkpoint=None):
        trainer = make_trainer(FastAdversarialTraining(EPS, warmup_steps=3, space=SPACE), max_epochs=epochs)
        moves = trained_moves(module := Table())
        trainer.fit(module, rows(2), ckpt_path=checkpoint, weights_only=True)
        trainer.save_checkpoint(f"{epochs}.ckpt")
        return weights(module), torch.cat(moves).abs().amax(dim=0)

    run(1)
    (resumed, _), (unbroken, reach) = run(2, "1.ckpt"), run(2)
    assert_same(resumed, unbroken)
    assert ((reach >= 2 * REACH) & (reach <= 3 * REACH)).all()


@pytest.mark.parametrize(
    ("run", "message"),
    [
        (lambda: TRS(eps=EPS, start_eps=0.01, warmup_epochs=1, space=SPACE), "start_eps must be at most"),
        (lambda: TRADES(EPS, norm="l2", space=SPACE), 'needs norm="linf"'),
        (lambda: diversity_decomposition(Table().nets, X, Y, 0.1, space=SPACE), "not for a mask"),
        (lambda: make_trainer(DVERGE(np.ones(4), space=SPACE)).fit(Table(), rows()), r"eps has shape \(4,\)"),
    ],
)
def test_what_does_not_fit_is_refused(run, message):
    with pytest.raises(ValueError, match=message):
        run()
