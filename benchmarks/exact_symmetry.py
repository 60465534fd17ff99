"""GroupAverage and CanonicalizedClassifier on Fashion-MNIST: accuracy on turned images, and under attack.

Every net is trained on upright images. A canonicalised one is also attacked by a search written out here, which aims at
each pose in turn and shares no code with the library's attacks.

    python -m benchmarks.exact_symmetry [--adversarial] [--device cuda --workers 8]
"""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from benchmarks.common import CACHE, describe_machine, quiet_trainer
from benchmarks.fashion import ShuffledBatches, fashion
from benchmarks.jobs import by_row, folder_for, in_parallel, kept, parser_for, print_table, settings_from
from benchmarks.small_models import two_convolutions
from lightning_robust.attacks import PGD, Triage
from lightning_robust.callbacks import AdversarialTraining
from lightning_robust.modules import CanonicalizedClassifier, Classifier
from lightning_robust.nets import GroupAverage


@dataclass(frozen=True)
class Protocol:
    train_images: int = 20_000
    epochs: int = 2
    split: str = "test"
    test_images: int = 2_000
    attacked_images: int = 200
    eps: float = 0.05
    adversarial: bool = False
    device: str = "cpu"


AVERAGED_AFTERWARDS, ATTACKED = "`GroupAverage`, C4, wrapped after training", "`CanonicalizedClassifier`, C4"
METHODS: dict[str, Callable[[nn.Module], Classifier]] = {
    "Plain": Classifier,
    AVERAGED_AFTERWARDS: Classifier,
    "`GroupAverage`, C4": lambda net: Classifier(GroupAverage(net, "C4")),
    ATTACKED: lambda net: CanonicalizedClassifier(net, "C4"),
    "`CanonicalizedClassifier`, D4": lambda net: CanonicalizedClassifier(net, "D4"),
}
ACCURACY = {"upright": ("Upright", 100, 1), "turned": ("Turned", 100, 1), "seconds": ("Training, s", 1, 0)}
ATTACKS = {
    "identity": ("Left upright", 100, 1),
    "inner": ("PGD, pose held", 100, 1),
    "training": ("PGD as in training", 100, 1),
    "called": ("PGD and the pose search", 100, 1),
    "triage": ("Triage", 100, 1),
    "by_hand": ("By hand", 100, 1),
    "both": ("Worst of the last two", 100, 1),
}


def survive_each_pose(module: CanonicalizedClassifier, x: Tensor, y: Tensor, eps: float, steps: int = 40) -> Tensor:
    """For C4, in linf: sign steps towards inputs on which one quarter turn both scores best and is misclassified."""
    net, scorer = module.model.net, module.model.scorer
    survives = module(x).argmax(dim=1) == y
    for turns, weight in ((turns, weight) for turns in range(4) for weight in (0.3, 3)):
        if not len(rows := survives.nonzero().squeeze(1)):
            break
        inputs, labels = x[rows], y[rows].unsqueeze(1)
        for step in range(steps):
            copies = [inputs.requires_grad_().rot90(turns + more, (2, 3)) for more in range(4)]
            scores, logits = torch.stack([scorer(copy) for copy in copies], dim=1), net(copies[0])
            lead = scores[:, 0] - scores[:, 1:].amax(dim=1)
            margin = logits.scatter(1, labels, -torch.inf).amax(dim=1) - logits.gather(1, labels).squeeze(1)
            if (hit := (lead > 0) & (margin > 0) & survives[rows]).any():
                survives[rows[hit]] = module(inputs[hit]).argmax(dim=1) == y[rows[hit]]
            (gradient,) = torch.autograd.grad((margin.clamp(max=0.2) + weight * lead.clamp(max=0.2)).sum(), inputs)
            inputs = inputs.detach() + eps / 2 * (1 - step / steps) * gradient.sign()
            inputs = inputs.clamp(x[rows] - eps, x[rows] + eps).clamp(0, 1)
    return survives


def under_attack(module: CanonicalizedClassifier, x: Tensor, y: Tensor, eps: float) -> dict[str, Tensor]:
    def survive(attack: PGD | Triage, model: nn.Module, x: Tensor = x) -> Tensor:
        return model(attack(model, x, y)).argmax(dim=1) == y

    copies = torch.stack([x.rot90(turns, (2, 3)) for turns in range(4)])
    poses = torch.stack([module.model.scorer(copy) for copy in copies]).argmax(dim=0)
    triage, by_hand = survive(Triage(eps), module), survive_each_pose(module, x, y, eps)
    return {
        "identity": poses == 0,
        "inner": survive(PGD(eps), module.model.net, copies[poses, torch.arange(len(x), device=x.device)]),
        "training": survive(PGD(eps).for_training(0, 0), module),
        "called": survive(PGD(eps), module),
        "triage": triage,
        "by_hand": by_hand,
        "both": triage & by_hand,
    }


def measure(protocol: Protocol, name: str, seed: int) -> dict[str, float]:
    torch.manual_seed(seed)
    module, device = METHODS[name](two_convolutions()), protocol.device
    batches = ShuffledBatches(*fashion("train", protocol.train_images, device), 128, seed)
    callbacks = [AdversarialTraining(PGD(protocol.eps, steps=3))] if protocol.adversarial else []
    clock = time.process_time if device == "cpu" else time.perf_counter
    start = clock()
    quiet_trainer(*callbacks, max_epochs=protocol.epochs, accelerator=device, devices=1).fit(module, batches)
    seconds = clock() - start
    model = GroupAverage(module, "C4") if name == AVERAGED_AFTERWARDS else module
    model.to(device).eval().requires_grad_(False)
    x, y = fashion(protocol.split, protocol.test_images, device)
    correct = torch.stack([model(x.rot90(turns, (2, 3))).argmax(dim=1) == y for turns in range(4)])
    results = {"upright": correct[0], "turned": correct[1:]}
    if name == ATTACKED:
        results |= under_attack(module, x[: protocol.attacked_images], y[: protocol.attacked_images], protocol.eps)
    return {key: values.float().mean().item() for key, values in results.items()} | {"seconds": seconds}


def run(protocol: Protocol, job: tuple[str, int]) -> dict[str, float]:
    name, seed = job
    path = folder_for(protocol, CACHE / "exact_symmetry") / f"{list(METHODS).index(name)}_seed{seed}.json"
    return kept(path, partial(measure, protocol, name, seed))


def main(arguments: list[str] | None = None) -> None:
    options = parser_for(__doc__, Protocol, split=["val", "test"]).parse_args(arguments)
    protocol = settings_from(options, Protocol)
    names = ["Plain", ATTACKED] if protocol.adversarial else list(METHODS)
    jobs = [(name, seed) for seed in options.seeds for name in names]
    print(describe_machine(protocol.device))
    rows = by_row((name for name, _ in jobs), in_parallel(partial(run, protocol), jobs, options.workers))
    print_table(rows, ACCURACY)
    print_table({ATTACKED: rows[ATTACKED]}, ATTACKS)


if __name__ == "__main__":
    main()
