"""A user's callbacks, from public names alone, and modules that do the same by hand. It also runs under torchrun."""

import copy
import sys

import torch
from lightning.pytorch.strategies import DDPStrategy
from torch import nn

from lightning_robust.attacks import PGD
from lightning_robust.callbacks import AdversarialTraining, TrainingCallback
from tests.contracts.rows import module_class
from tests.contracts.two_ranks import Sharded, fsdp2, whole_weights
from tests.support import Plain, loader, make_trainer

ATTACK = PGD(0.1, steps=2)


def attacked(module, batch_idx, model, x, y):
    return ATTACK.for_training(module.current_epoch, batch_idx)(model, x, y)


def uphill(gradients):
    """Sharpness-aware minimisation: one step of a fixed length in the space of all parameters."""
    length = sum(g.square().sum() for g in gradients.values()) ** 0.5
    return {p: 0.05 / length * g for p, g in gradients.items()}


class Attacked(TrainingCallback):
    def change_batch(self, step):
        return step.with_inputs(attacked(step.pl_module, step.batch_idx, step.model, step.x, step.y))


class AttackedByHand:
    def loss(self, batch, batch_idx):
        return super().loss((attacked(self, batch_idx, self, *batch), batch[1]), batch_idx)


class Pairing(TrainingCallback):
    def prepare_step(self, step):
        return attacked(step.pl_module, step.batch_idx, step.model, step.x, step.y)

    def loss_term(self, step):
        return nn.functional.mse_loss(step.model(step.prepared), step.outputs(step.x))


class PairingByHand:
    def loss(self, batch, batch_idx):
        adversarial = attacked(self, batch_idx, self, *batch)
        loss, moved = super().loss(batch, batch_idx), self(adversarial)
        for net in self.nets:
            net[1].track_running_stats = False
        clean = self(batch[0])
        for net in self.nets:
            net[1].track_running_stats = True
        return loss + nn.functional.mse_loss(moved, clean)


class Uphill(TrainingCallback):
    def perturb_weights(self, step):
        return uphill(step.gradients())


class UphillByHand:
    def loss(self, batch, batch_idx):
        return self.loss_uphill(lambda module: Plain.loss(module, batch, batch_idx))

    def loss_uphill(self, loss_of):
        twin = copy.deepcopy(self, {id(self.trainer): None})
        gradients = torch.autograd.grad(loss_of(twin), list(twin.parameters()))
        self.saved = copy.deepcopy(list(self.parameters()))
        for parameter, offset in uphill(dict(zip(self.parameters(), gradients, strict=True))).items():
            parameter.data += offset
        return loss_of(self)

    def on_after_backward(self):
        for parameter, saved in zip(self.parameters(), self.saved, strict=True):
            parameter.data.copy_(saved)


class Shrink(TrainingCallback):
    def after_optimizer_step(self, pl_module, optimizer):
        pl_module.nets[0][4].weight.mul_(1 - 0.1 / self.optimizer_steps)


class ShrinkByHand:
    steps = 0

    def on_train_start(self):
        def shrink(*_):
            if self.nets[0][4].weight.grad is not None:
                self.steps += 1
                self.nets[0][4].weight.data.mul_(1 - 0.1 / self.steps)

        self.trainer.optimizers[0].register_step_post_hook(shrink)


class AllByHand(ShrinkByHand, UphillByHand):
    """Both attacks see the true weights, and the perturbation climbs the whole loss on the changed batch."""

    def loss(self, batch, batch_idx):
        adversarial = attacked(self, batch_idx, self, *batch)

        def whole_loss(module):
            loss, moved = Plain.loss(module, (adversarial, batch[1]), batch_idx), module(adversarial)
            buffers = {name: buffer.clone() for name, buffer in module.named_buffers()}
            return loss + nn.functional.mse_loss(moved, torch.func.functional_call(module, buffers, batch[0]))

        return self.loss_uphill(whole_loss)


CASES = {
    "change_batch": ([Attacked], AttackedByHand),
    "loss_term": ([Pairing], PairingByHand),
    "perturb_weights": ([Uphill], UphillByHand),
    "after_optimizer_step": ([Shrink], ShrinkByHand),
    "all": ([Uphill, Shrink, Pairing, Attacked], AllByHand),
}


class Unlabelled:
    """The second rank's last batch has no labels."""

    batches = 0

    def on_after_batch_transfer(self, batch, dataloader_idx):
        self.batches += 1
        return batch[0], torch.full_like(batch[1], -100) if self.batches == 3 and self.global_rank else batch[1]

    def loss(self, batch, batch_idx):
        self.saw_no_labels = bool((batch[1] < 0).all())
        return nn.functional.cross_entropy(self(batch[0]), batch[1], reduction="sum") / 8


def main(folder):
    def train(callbacks, *mixins, strategy="ddp"):
        module = module_class(*mixins, Plain)()
        make_trainer(*callbacks, devices=2, strategy=strategy, accumulate_grad_batches=2).fit(module, loader(48))
        return module

    results = {
        "callbacks": whole_weights(train(kind() for kind in CASES["all"][0])),
        "by hand": whole_weights(train([], AllByHand)),
    }
    for name, mixins, strategy in (("ddp", (), DDPStrategy(broadcast_buffers=False)), ("fsdp2", (Sharded,), fsdp2())):
        module = train([AdversarialTraining(ATTACK), Pairing()], *mixins, Unlabelled, strategy=strategy)
        assert module.saw_no_labels == bool(module.global_rank)
        results["unlabelled", name] = whole_weights(module)
    try:
        train([Uphill()], Sharded, strategy=fsdp2())
    except ValueError as error:
        results["fsdp2"] = str(error)
    torch.save(results, f"{folder}/rank{torch.distributed.get_rank()}.pt")


if __name__ == "__main__":
    main(sys.argv[1])
