"""Subclasses of the public bases, from public names alone. As rows, they show what a user's class gets for free."""

import torch
from torch.nn import functional as F

from lightning_robust.attacks import PGD, Attack
from lightning_robust.metrics import RobustnessMetric
from lightning_robust.tasks import Classification


class OneStep(Attack):
    def perturb(self, model, x, y):
        (gradient,) = torch.autograd.grad(self.task.loss(model(x.requires_grad_()), y).sum(), x)
        # Not every device has float64.
        x, gradient = (tensor.double() if x.is_cpu else tensor.float() for tensor in (x, gradient))
        direction = gradient.sign() if self.norm == "linf" else F.normalize(gradient.flatten(1)).view_as(x)
        pixels = self.space.to_pixels(x) + self.eps * direction
        return self.space.from_pixels(pixels.clamp(*self.space.bounds) if self.space.bounds else pixels)


class LargestMargin(Classification):
    def loss(self, outputs, y):
        return outputs.scatter(1, y[:, None], -torch.inf).amax(dim=1) - outputs.gather(1, y[:, None])[:, 0]


class ConfidenceUnderAttack(RobustnessMetric):
    def measure(self, model, x, y):
        attacked = PGD(0.1, steps=8, early_stop=False)(model, x, y)
        return model(attacked).softmax(dim=1).gather(1, y[:, None])[:, 0]
