"""A training step with a callback under a Trainer, against a plain torch loop."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial

import torch
from lightning import Callback, LightningModule, Trainer
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

from benchmarks.common import quiet_trainer
from benchmarks.gpu import by_hand
from benchmarks.gpu.attacks import VARIANTS, peers_of_pgd
from benchmarks.gpu.measuring import Comparison, Runs, Timing, clock
from benchmarks.gpu.subject import Subject
from lightning_robust.attacks import PGD
from lightning_robust.callbacks import LOTOS, AdvEOAP, AdversarialTraining

# The first step finds the model's parts, and for LOTOS clips them.
UNTIMED_STEPS = 1

Step = Callable[[], None]


class Classifier(LightningModule):
    """Each of its members starts from weights of its own."""

    def __init__(self, subject: Subject, members: int) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.members = nn.ModuleList(subject.size.build() for _ in range(members))

    def forward(self, x: Tensor) -> Tensor:
        return torch.stack([member(x) for member in self.members]).mean(dim=0)

    def training_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        return F.cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), 0.01, momentum=0.9)


class Finished(Exception):
    pass


class Stopwatch(Callback):
    """Waits for the device only before the first timed step and after the last, where it ends the run."""

    def __init__(self, steps: int) -> None:
        self.steps = steps
        self.times: list[float] = []

    def on_train_batch_end(self, trainer: Trainer, module: LightningModule, *_: object) -> None:
        if trainer.global_step in (UNTIMED_STEPS, UNTIMED_STEPS + self.steps):
            self.times.append(clock(module.device))
        if len(self.times) == 2:
            raise Finished


def under_a_trainer(
    subject: Subject, members: int, build: Callable[[], Callback], layout: torch.memory_format, steps: int
) -> Timing:
    """The run stops short of the epoch's last step, which does more than the others."""
    watch, batch = Stopwatch(steps), (subject.x.contiguous(memory_format=layout), subject.y)
    trainer = quiet_trainer(build(), watch, accelerator=subject.device.type, devices=1, max_epochs=1)
    loader = DataLoader([batch] * (UNTIMED_STEPS + steps + 1), batch_size=None)
    with suppress(Finished):
        trainer.fit(Classifier(subject, members).to(memory_format=layout), loader)
    start, end = watch.times
    return Timing((end - start) / steps)


def in_a_loop(
    subject: Subject,
    members: int,
    plan: Callable[[Classifier, torch.optim.Optimizer], Step],
    layout: torch.memory_format = torch.contiguous_format,
) -> Timing:
    module = Classifier(subject, members).to(subject.device, memory_format=layout)
    step, times = plan(module, module.configure_optimizers()), []
    for count in (UNTIMED_STEPS, subject.size.timed_steps):
        for _ in range(count):
            step()
        times.append(clock(subject.device))
    return Timing((times[1] - times[0]) / subject.size.timed_steps)


def descend(optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def with_pgd(
    subject: Subject, members: int, kind: type[Callback], loss: Callable[[Classifier, by_hand.Attack], Tensor]
) -> Comparison:
    steps = subject.size.attack_steps // 2

    def ours(settings: dict[str, object], layout: torch.memory_format) -> Timing:
        attack = PGD(subject.eps, steps, **settings)
        return under_a_trainer(subject, members, partial(kind, attack), layout, subject.size.timed_steps)

    def peer(attack: by_hand.Attack, layout: torch.memory_format) -> Timing:
        def plan(module: Classifier, optimizer: torch.optim.Optimizer) -> Step:
            return lambda: descend(optimizer, loss(module, attack))

        return in_a_loop(subject, members, plan, layout)

    return Comparison(
        f"A step of {kind.__name__} with PGD-{steps}, on {members} x {len(subject.x)} images",
        {name: partial(ours, *variant) for name, variant in VARIANTS.items()},
        {name: partial(peer, *setting) for name, setting in peers_of_pgd(subject.eps, steps).items()},
    )


def adversarial_training(subject: Subject) -> Comparison:
    def loss(module: Classifier, attack: by_hand.Attack) -> Tensor:
        return module.training_step((attack(module, subject.x, subject.y), subject.y))

    return with_pgd(subject, 1, AdversarialTraining, loss)


def adveoap(subject: Subject) -> Comparison:
    def loss(module: Classifier, attack: by_hand.Attack) -> Tensor:
        batch = subject.x, subject.y
        return by_hand.adveoap_term(module.members, attack, *batch) + module.training_step(batch)

    return with_pgd(subject, subject.size.members, AdvEOAP, loss)


def lotos(subject: Subject) -> Comparison:
    members, batch, steps = subject.size.members, (subject.x, subject.y), subject.size.timed_steps

    def plainly(module: Classifier, optimizer: torch.optim.Optimizer) -> Step:
        return lambda: descend(optimizer, module.training_step(batch))

    def with_top_vectors(module: Classifier, optimizer: torch.optim.Optimizer) -> Step:
        vectors = by_hand.TopVectors(module.members, subject.x)

        def step() -> None:
            descend(optimizer, module.training_step(batch) + vectors.penalty())
            vectors.constrain()

        return step

    run = partial(under_a_trainer, subject, members)
    paper = partial(LOTOS, weight=0.05, mal=0.8, max_norm=1.0)  # as by hand
    ours: Runs = {
        "default": partial(run, paper, torch.contiguous_format, steps),
        "channels-last": partial(run, paper, torch.channels_last, steps),
        "with a full clip": partial(run, partial(paper, every_n_steps=1), torch.contiguous_format, 1),
    }
    plans = {"by hand, rescaling": with_top_vectors, "no defence": plainly}
    return Comparison(
        f"A step of LOTOS on {members} x {len(subject.x)} images; one in {LOTOS().every_n_steps} has a full clip",
        ours,
        {
            name + variant: partial(in_a_loop, subject, members, plan, layout)
            for variant, layout in {"": torch.contiguous_format, ", channels-last": torch.channels_last}.items()
            for name, plan in plans.items()
        },
    )
