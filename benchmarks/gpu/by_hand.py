"""The methods in plain torch, with no checks. None of them waits for the device."""

from collections.abc import Callable, Sequence
from itertools import permutations

import torch
from torch import Tensor, nn
from torch.nn import functional as F

Attack = Callable[[nn.Module, Tensor, Tensor], Tensor]


def pgd(model: nn.Module, x: Tensor, y: Tensor, eps: float, steps: int) -> Tensor:
    was_training, low, high = model.training, (x - eps).clamp(min=0), (x + eps).clamp(max=1)
    model.eval()
    found = (x + torch.empty_like(x).uniform_(-eps, eps)).clamp(low, high)
    for _ in range(steps):
        (gradient,) = torch.autograd.grad(F.cross_entropy(model(found.requires_grad_()), y), found)
        found = found.detach().add(gradient.sign(), alpha=step_size(eps, steps)).clamp_(low, high)
    model.train(was_training)
    return found


def step_size(eps: float, steps: int) -> float:
    return eps * max(0.25, 2.5 / steps)


def adveoap_term(members: Sequence[nn.Module], attack: Attack, x: Tensor, y: Tensor) -> Tensor:
    logits = torch.stack([member(attack(member, x, y)) for member in members], dim=1)
    cross_entropy = sum(F.cross_entropy(scores, y) for scores in logits.unbind(dim=1))
    wrong = logits.scatter(2, y[:, None, None].expand(-1, len(members), 1), -1e4).softmax(dim=2)
    logdet = torch.linalg.slogdet(wrong @ wrong.mT + 1e-6 * torch.eye(len(members), device=x.device))[1]
    mean = wrong.mean(dim=1)
    entropy = -(mean * (mean + 1e-6).log()).sum(dim=1)
    return cross_entropy - (0.5 * logdet + 10 * entropy).mean()


class TopVectors:
    """LOTOS at its cheapest: one power iteration for each step, and rescaling where the library deflates and clips."""

    def __init__(self, members: Sequence[nn.Module], x: Tensor) -> None:
        self.vectors: dict[nn.Conv2d, Tensor] = {}
        layers = [[layer for layer in member.modules() if isinstance(layer, nn.Conv2d)] for member in members]
        self.groups = list(zip(*layers, strict=True))
        hooks = [layer.register_forward_pre_hook(self._start) for group in self.groups for layer in group]
        with torch.no_grad():
            for member in members:
                member(x)
        for hook in hooks:
            hook.remove()

    def _start(self, layer: nn.Conv2d, inputs: tuple[Tensor]) -> None:
        vector = torch.randn_like(inputs[0][:1])
        self.vectors[layer] = vector / vector.norm()

    def penalty(self) -> Tensor:
        pairs = (pair for group in self.groups for pair in permutations(group, 2))
        return 0.05 * sum((gain(layer, self.vectors[other]) - 0.8).relu() for layer, other in pairs)

    def constrain(self) -> None:
        for layer, vector in self.vectors.items():
            probe = vector.detach().requires_grad_()
            (direction,) = torch.autograd.grad(norm := gain(layer, probe), probe)
            self.vectors[layer] = direction / direction.norm()
            layer.weight.detach().div_(norm.detach().clamp(min=1))


def gain(layer: nn.Conv2d, vector: Tensor) -> Tensor:
    return F.conv2d(vector, layer.weight, None, layer.stride, layer.padding).norm()
