"""TRADES and AWP written into a module, from their formulas.

The searches are the library's, since in 16 bits any other rounding flips the signs of gradients.
tests/callbacks/test_trades.py writes that of TRADES by hand too, in float64.
"""

import torch
from torch.nn import functional as F

from lightning_robust.attacks import PGD
from lightning_robust.attacks.internal import DivergencePGD
from lightning_robust.ensembles import adveoap_loss
from tests.support import Steps

EPS, BETA, STEPS, GAMMA = 0.1, 3.0, 2, 0.02
ATTACK = PGD(EPS, STEPS)


def widened(tensor):
    return tensor if tensor.dtype == torch.float64 else tensor.float()


def divergence(clean, moved):
    log_p, log_q = widened(clean).log_softmax(dim=1), widened(moved).log_softmax(dim=1)
    return F.kl_div(log_q, log_p, reduction="none", log_target=True).sum(dim=1).mean()


class TRADESByHand:
    def loss(self, batch, batch_idx):
        return self.with_inputs_fixed(batch, batch_idx)()

    def with_inputs_fixed(self, batch, batch_idx):
        adversarial = DivergencePGD(EPS, STEPS).for_training(self.current_epoch, batch_idx)(self, *batch)

        def loss():
            logits = []
            with self.register_forward_hook(lambda *call: logits.append(call[-1])):
                task_loss = super(TRADESByHand, self).loss(batch, batch_idx)
            # Past the mixins that note the clean batch for batch norm.
            return task_loss + BETA * divergence(*logits, Steps.forward(self, adversarial))

        return loss


class Unattacked:
    def with_inputs_fixed(self, batch, batch_idx):
        return lambda: F.cross_entropy(self(batch[0]), batch[1])


class Attacked(Unattacked):
    def with_inputs_fixed(self, batch, batch_idx):
        adversarial = ATTACK.for_training(self.current_epoch, batch_idx)(self, *batch)
        return super().with_inputs_fixed((adversarial, batch[1]), batch_idx)


class EachMemberAttacked:
    def with_inputs_fixed(self, batch, batch_idx):
        x, y = batch
        inputs = {
            net: ATTACK.for_training(self.current_epoch, batch_idx, member=i)(net, x, y)
            for i, net in enumerate(self.nets)
        }

        def loss():
            task_loss = F.cross_entropy(self(x), y)
            return task_loss + adveoap_loss(torch.stack([net(inputs[net]) for net in self.nets]), y, 0.2, 2.0)

        return loss


class AWPByHand:
    """Goes before one of the classes above, which attacks once, at the true weights."""

    def loss(self, batch, batch_idx):
        loss = self.with_inputs_fixed(batch, batch_idx)
        weights = [weight for weight in self.parameters() if weight.ndim > 1 and weight.requires_grad]
        statistics, scaler = [buffer.clone() for buffer in self.buffers()], self.trainer.scaler
        gradients = torch.autograd.grad(loss() if scaler is None else scaler.scale(loss()), weights)
        for buffer, saved in zip(self.buffers(), statistics, strict=True):
            buffer.copy_(saved)
        self.true_weights = {weight: weight.detach().clone() for weight in weights}
        for weight, gradient in zip(weights, map(widened, gradients), strict=True):
            if gradient.isfinite().all():
                weight.data += GAMMA * widened(weight.data).norm() / (gradient.norm() + 1e-20) * gradient
        torch.clear_autocast_cache()
        return loss()

    def on_after_backward(self):
        for weight, saved in self.true_weights.items():
            weight.data.copy_(saved)
