"""PGD and Triage on one batch. Each row also gives its robust accuracy, since a weaker attack is no faster one."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from benchmarks.gpu import by_hand
from benchmarks.gpu.measuring import Comparison, Timing, clock
from benchmarks.gpu.subject import CLASSES, Subject
from lightning_robust.attacks import PGD, Triage

try:
    import torchattacks
except ImportError:
    torchattacks = None

# The settings of the attack, and the layout of the model and the images.
VARIANTS = {
    "default": ({}, torch.contiguous_format),
    "channels-last": ({}, torch.channels_last),
    "bfloat16": ({"precision": "bfloat16"}, torch.contiguous_format),
    "bfloat16, channels-last": ({"precision": "bfloat16"}, torch.channels_last),
    "tuned=False": ({"tuned": False}, torch.contiguous_format),
}


def timed(
    subject: Subject, attack: by_hand.Attack, layout: torch.memory_format = torch.contiguous_format
) -> Callable[[], Timing]:
    model, x = subject.model(layout), subject.x.contiguous(memory_format=layout)

    def run() -> Timing:
        start = clock(subject.device)
        found = attack(model, x, subject.y)
        seconds = clock(subject.device) - start
        return Timing(seconds, f"leaves {subject.survivors(model, found).float().mean():.1%}")

    return run


def in_bfloat16(attack: by_hand.Attack, model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    with torch.autocast(x.device.type, torch.bfloat16):
        return attack(model, x, y)


def peers_of_pgd(eps: float, steps: int) -> dict[str, tuple[by_hand.Attack, torch.memory_format]]:
    """Also in each variant's precision and layout, so that no ratio comes from those alone."""

    def theirs(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
        return torchattacks.PGD(model, eps, by_hand.step_size(eps, steps), steps)(x, y)

    plain = {"by hand": partial(by_hand.pgd, eps=eps, steps=steps)} | ({"torchattacks": theirs} if torchattacks else {})
    return {peer: (attack, torch.contiguous_format) for peer, attack in plain.items()} | {
        f"{peer}, {name}": (partial(in_bfloat16, attack) if "precision" in settings else attack, layout)
        for peer, attack in plain.items()
        for name, (settings, layout) in VARIANTS.items()
        if "precision" in settings or layout != torch.contiguous_format
    }


def pgd(subject: Subject, early_stop: bool, title: str) -> Comparison:
    steps = subject.size.attack_steps
    build = partial(PGD, subject.eps, steps, early_stop=early_stop)
    ours = {name: timed(subject, build(**settings), layout) for name, (settings, layout) in VARIANTS.items()}
    peers = {name: timed(subject, *peer) for name, peer in peers_of_pgd(subject.eps, steps).items()}
    return Comparison(f"PGD-{steps} on {len(subject.x)} images, {title}", ours, peers)


def pgd_with_every_step(subject: Subject) -> Comparison:
    return pgd(subject, False, "every step run")


def pgd_with_early_stop(subject: Subject) -> Comparison:
    return pgd(subject, True, "early stop against peers that have none")


def autoattack(subject: Subject, model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    """torchattacks' four parts, each on the samples that are left. Its own `AutoAttack` takes only 10 steps."""
    shared, steps = {"model": model, "eps": subject.eps}, subject.size.autoattack_steps
    parts = [
        torchattacks.APGD(**shared, steps=steps),
        torchattacks.APGDT(**shared, steps=steps, n_classes=CLASSES),
        torchattacks.FAB(**shared, steps=steps, multi_targeted=True, n_classes=CLASSES),
        torchattacks.Square(**shared, n_queries=subject.size.square_queries, resc_schedule=False),
    ]
    found = x.clone()
    for part in parts:
        with torch.no_grad():
            left = model(found).argmax(dim=1) == y
        if left.any():
            found[left] = part(x[left], y[left]).detach()
    return found


def triage(subject: Subject) -> Comparison:
    steps = subject.size.autoattack_steps
    peers = {f"PGD-{steps} by hand": timed(subject, partial(by_hand.pgd, eps=subject.eps, steps=steps))}
    if torchattacks:
        peers["torchattacks"] = timed(subject, partial(autoattack, subject))
    clean = subject.survivors(subject.model(), subject.x).float().mean()
    title = f"Triage on {len(subject.x)} images, of which {clean:.1%} are correct, against AutoAttack's four parts"
    ours = {"default": Triage(subject.eps), "tuned=False": Triage(subject.eps, tuned=False)}
    return Comparison(title, {name: timed(subject, attack) for name, attack in ours.items()}, peers)
