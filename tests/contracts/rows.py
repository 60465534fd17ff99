"""The rows of the contract matrix. An entry here joins every contract test of its kind.

A callback goes in CALLBACKS, with a mixin that writes its method into the module. A metric goes in METRICS. An attack
goes under its class's name in ATTACKS if it takes `eps`, `norm`, `space` and `seed` itself, in NORM_BOUNDED_ATTACKS if
it needs another attack or an ensemble, and in EVERY_ATTACK if it has no norm.
"""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import NamedTuple
from unittest.mock import patch

import torch
from torchmetrics.classification import MulticlassAccuracy, MulticlassAUROC, MulticlassF1Score

from lightning_robust import Ensemble, InputSpace
from lightning_robust.attacks import (
    APGD,
    BPDA,
    EOT,
    FAB,
    FGSM,
    MORA,
    PGD,
    SEA,
    AutoAttack,
    DropOne,
    MinimumNorm,
    RandomMember,
    Square,
    SummedLogits,
    TorchAttack,
    Transfer,
    Triage,
    WorstCase,
)
from lightning_robust.attacks.internal import NoisyFGSM
from lightning_robust.callbacks import (
    ADP,
    AWP,
    DVERGE,
    GAL,
    IGAT,
    LOTOS,
    PDD,
    TRADES,
    TRS,
    AdvEOAP,
    AdversarialTraining,
    EnsemblePenalty,
    FastAdversarialTraining,
    RobustnessMonitor,
    SoftEquivariance,
    SpectralClip,
    TrainingCallback,
)
from lightning_robust.core.logits import class_logits
from lightning_robust.core.sharding import overwrite, whole
from lightning_robust.ensembles import adveoap_loss, lotos_penalty
from lightning_robust.geometric import Affine, BoxSearch, Brightness, GeometricAttack
from lightning_robust.metrics import (
    ADE,
    CLEVER,
    FDE,
    AccuracyCurve,
    AdversarialAccuracy,
    AdversarialDistance,
    CleanAccuracy,
    CorruptionAccuracy,
    DiversityDecomposition,
    EquivarianceError,
    GeometricRobustness,
    MaskingChecks,
    TransferRate,
    TransformedAccuracy,
    UnderAttack,
    UnderTransform,
)
from lightning_robust.spectral import LayerOperator, clip_norm, deflate_top, estimate_singular
from lightning_robust.symmetry import as_representation, invariant_projector, soften
from lightning_robust.tasks import Segmentation
from tests.contracts import recipes_by_hand as recipes
from tests.contracts import rivals_by_hand as rivals
from tests.contracts import users_classes as users
from tests.contracts.clipping_by_hand import ClippingSchedule, FreshStatisticsByHand, LOTOSByHand, SpectralClipByHand
from tests.support import CLASSES, Function

ATTACK = PGD(eps=0.1, steps=2)
BOUND = 0.1


class AdversarialByHand:
    """eps rises over two epochs, and a quarter of each batch stays clean."""

    def loss(self, batch, batch_idx):
        x, y = batch
        strength = min(1.0, (self.current_epoch + (batch_idx + 1) / self.trainer.num_training_batches) / 2)
        attack = ATTACK.for_training(self.current_epoch, batch_idx, strength=strength)
        clean = len(x) // 4
        return super().loss((torch.cat([x[:clean], attack(self, x[clean:], y[clean:])]), y), batch_idx)


class FastByHand:
    """It rounds as the callback does. test_fast_adversarial_training.py has the formula in plain torch."""

    def loss(self, batch, batch_idx):
        x, y = batch
        attack = NoisyFGSM(0.03, noise=2).for_training(self.current_epoch, batch_idx)
        return super().loss((attack(self, x, y), y), batch_idx)


class AdvEOAPByHand:
    def loss(self, batch, batch_idx):
        x, y = batch
        attacks = [ATTACK.for_training(self.current_epoch, batch_idx, member=i) for i in range(len(self.nets))]
        adversarial = [attack(net, x, y) for attack, net in zip(attacks, self.nets, strict=True)]
        task_loss = 0.5 * super().loss(batch, batch_idx)
        logits = torch.stack([net(inputs) for net, inputs in zip(self.nets, adversarial, strict=True)])
        return task_loss + adveoap_loss(logits, y, logdet_weight=0.2, entropy_weight=2.0)


def clamp_weights(module):
    for parameter in module.parameters():
        parameter.detach().clamp_(-BOUND, BOUND)


class Clamp(TrainingCallback):
    """Holds the after-step mechanism to the contracts."""

    def after_optimizer_step(self, pl_module, optimizer):
        clamp_weights(pl_module)


class ClampByHand:
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        optimizer.register_step_post_hook(lambda *_: clamp_weights(self))
        return optimizer


def operator_of(layer):
    return LayerOperator(layer, (1, 4, 4) if isinstance(layer, torch.nn.Conv2d) else (64,))


class ClipsWithFunctions(ClippingSchedule):
    """With the public functions, as in a plain torch loop. They round as the callback does, so not one bit may differ.

    That checks when the callback calls them, in every precision. clipping_by_hand.py checks what they compute.
    """

    max_norm, k = 0.5, 1

    def first_vectors(self, layer):
        return estimate_singular(operator_of(layer), self.k).vectors

    def deflate(self, layer, vectors):
        return deflate_top(operator_of(layer), vectors, self.max_norm).vectors

    def clip(self, layer, vectors):
        return clip_norm(operator_of(layer), self.max_norm, start=vectors, seed=self.steps).vectors

    def constrain_average(self):
        for layer, start in zip(self.layers, self.vectors, strict=True):
            norm = estimate_singular(operator_of(layer), self.k, start=start, seed=self.steps).values[0]
            layer.weight.data *= (self.max_norm / norm).clamp(max=1)


class LOTOSWithFunctions(ClipsWithFunctions):
    max_norm, k = 0.9, 2

    def on_train_start(self):
        super().on_train_start()
        self.operators = list(map(operator_of, self.layers))

    def loss(self, batch, batch_idx):
        layers, vectors = ([items[0::2], items[1::2]] for items in (self.operators, self.vectors))
        return super().loss(batch, batch_idx) + 0.3 * lotos_penalty(layers, vectors, mal=0.02)


class DefaultsWithFunctions(ClippingSchedule):
    """LOTOS(): each convolution with its batch norm, at half of its first norm, and with the relative penalty."""

    def first_vectors(self, layer):
        return estimate_singular(self.pair_of(layer)).vectors if layer.weight.ndim == 4 else None

    def pair_of(self, layer):
        return LayerOperator(layer, (1, 4, 4), batch_norm=next(net[1] for net in self.nets if net[0] is layer))

    def on_train_start(self):
        super().on_train_start()
        self.layers, self.vectors, self.limits = self.layers[::2], self.vectors[::2], {}
        self.pairs = {layer: self.pair_of(layer) for layer in self.layers}

    def loss(self, batch, batch_idx):
        task_loss = super().loss(batch, batch_idx)
        return task_loss + 2 * lotos_penalty([list(self.pairs.values())], [self.vectors], 0.05, relative=True)

    def deflate(self, layer, vectors):
        pair = self.pairs[layer]
        vectors = deflate_top(pair, vectors, self.limits.get(layer, 1e30)).vectors.contiguous()
        if self.trainer.world_size > 1:  # between full clips, each rank has statistics of its own
            torch.distributed.broadcast(vectors, 0)
            if type(pair.parameter) is torch.nn.Parameter:
                torch.distributed.broadcast(pair.parameter.data, 0)
        return vectors

    def settle(self):
        if getattr(self, "drifted", False):
            self.renew()
        super().settle()

    def clip(self, layer, vectors):
        pair = self.pairs[layer]
        if layer not in self.limits:
            self.limits[layer] = max(2, estimate_singular(pair, start=vectors).values.item() / 2)
        vectors = clip_norm(pair, self.limits[layer], start=vectors, seed=self.steps).vectors
        return estimate_singular(pair, start=vectors, seed=self.steps).vectors

    def constrain_average(self):
        self.renew()
        for layer, start in zip(self.layers, self.vectors, strict=True):
            pair = self.pairs[layer]
            pair.parameter.data *= (self.limits[layer] / estimate_singular(pair, start=start).values[0]).clamp(max=1)


class MaxErrorByHand(FreshStatisticsByHand):
    def on_train_start(self):
        self.limit_error()
        self.stale = False
        self.trainer.optimizers[0].register_step_post_hook(lambda *_: self.limit_error())

    def limit_error(self):
        soften(self, "D4", max_error=0.2)
        self.stale = True

    constrain_average = limit_error


class LatentByHand(FreshStatisticsByHand):
    """The latent rule in the module's hooks. test_soft_equivariance.py has the filter in the forward pass instead."""

    def on_train_start(self):
        self.reshard_members()
        self.kernels = [net[0].weight for net in self.nets]
        self.latents, self.swapped = [whole(kernel).detach().clone() for kernel in self.kernels], False
        self.show_filtered()
        self.trainer.optimizers[0].register_step_post_hook(lambda *_: self.show_filtered())

    def on_before_optimizer_step(self, optimizer):
        gradients = [parameter.grad for parameter in self.parameters()]
        if all(gradient is not None and whole(gradient).isfinite().all() for gradient in gradients):
            self.swapped = self.stale = True
            for kernel, latent in zip(self.kernels, self.latents, strict=True):
                overwrite(kernel.grad, self.filtered(whole(kernel.grad)))
                overwrite(kernel, latent)

    def show_filtered(self):
        if self.swapped:
            self.latents, self.swapped = [whole(kernel).detach().clone() for kernel in self.kernels], False
        for kernel, latent in zip(self.kernels, self.latents, strict=True):
            overwrite(kernel, self.filtered(latent))

    def filtered(self, kernel):
        return invariant_projector(as_representation("C4", "grid(3, 3)"), 0.5)(kernel.flatten(1)).view_as(kernel)


class CallbackRow(NamedTuple):
    build: Callable[[], list]
    by_hand: tuple[type, ...]
    """Mixins that write the same method into the module."""
    reads_values: bool = True
    """Whether it uses more of a batch than the shape of its inputs."""
    refuses: tuple[str, ...] = ()
    """The settings of test_drop_in.py in which it has to refuse to run, or warn that it does nothing."""
    has_bounds: bool = True
    """Whether it moves inputs, and so has to know their range."""
    runs_sharded: bool = True
    atol: float = 0.0
    """Above 0 where `by_hand` rounds in another way. Such a row is not compared in 16 bits, which amplify that."""
    while_compared: Callable = nullcontext


def exact_lanczos():
    """A clip's rounds take 8 Lanczos iterations. With 16 they span the convolution's input, and so equal an SVD."""
    return patch("lightning_robust.spectral._clip._ITERATIONS_IN_ROUND", 16)


# Over two epochs, rounding in float32 takes the library up to 2e-6 from the SVD in float64.
DENSE_SVD = {"atol": 1e-5, "while_compared": exact_lanczos}


def adversarial_training():
    return AdversarialTraining(ATTACK, warmup_epochs=2, clean_share=0.25)


def adveoap():
    return AdvEOAP(ATTACK, logdet_weight=0.2, entropy_weight=2.0, task_weight=0.5)


def lotos():
    return LOTOS(weight=0.3, mal=0.02, k=2, max_norm=0.9, layers=["Conv2d", "Linear"], every_n_steps=3)


def trades():
    return TRADES(recipes.EPS, recipes.BETA, recipes.STEPS)


def with_awp(build, by_hand, **settings):
    return CallbackRow(
        lambda: [AWP(recipes.GAMMA), *build()], (recipes.AWPByHand, by_hand), runs_sharded=False, **settings
    )


def monitor():
    return RobustnessMonitor({name: build() for name, build in MONITORED.items()})


CALLBACKS = {
    "AdversarialTraining": CallbackRow(lambda: [adversarial_training()], (AdversarialByHand,)),
    "FastAdversarialTraining": CallbackRow(lambda: [FastAdversarialTraining(0.03)], (FastByHand,)),
    "AdvEOAP": CallbackRow(lambda: [adveoap()], (AdvEOAPByHand,)),
    "RobustnessMonitor": CallbackRow(lambda: [monitor()], ()),
    "SpectralClip": CallbackRow(
        lambda: [SpectralClip(0.9, every_n_steps=3)], (SpectralClipByHand,), False, **DENSE_SVD
    ),
    "SpectralClip, functions": CallbackRow(lambda: [SpectralClip(0.5, every_n_steps=3)], (ClipsWithFunctions,), False),
    "LOTOS": CallbackRow(lambda: [lotos()], (LOTOSByHand,), False, **DENSE_SVD),
    "LOTOS, functions": CallbackRow(lambda: [lotos()], (LOTOSWithFunctions,), False),
    "LOTOS, default functions": CallbackRow(
        lambda: [LOTOS(every_n_steps=3)], (DefaultsWithFunctions,), False, atol=1e-5
    ),
    "SoftEquivariance": CallbackRow(
        lambda: [SoftEquivariance("C4", softness=0.5)], (LatentByHand,), False, ("LBFGS", "bf16-mixed, bf16 layers")
    ),
    "SoftEquivariance, max_error": CallbackRow(
        lambda: [SoftEquivariance("D4", max_error=0.2)], (MaxErrorByHand,), False, ("bf16-mixed, bf16 layers",)
    ),
    "ADP": CallbackRow(lambda: [ADP(rivals.ATTACK, 1.0, 0.2)], (rivals.ADPByHand,)),
    "GAL": CallbackRow(lambda: [GAL(0.3)], (rivals.GALByHand,), has_bounds=False, runs_sharded=False),
    "TRS": CallbackRow(
        lambda: [TRS(0.5, 0.01, 0.1, steps=1, start_eps=0.05, warmup_epochs=2)], (rivals.TRSByHand,), runs_sharded=False
    ),
    "DVERGE": CallbackRow(lambda: [DVERGE(0.1, 2, layers=["0", "2"], task_weight=0.5)], (rivals.DVERGEByHand,)),
    "PDD": CallbackRow(lambda: [PDD(0.2)], (rivals.PDDByHand,), has_bounds=False, runs_sharded=False),
    "IGAT": CallbackRow(lambda: [IGAT(rivals.ATTACK, 1.0, 0.5)], (rivals.IGATByHand,)),
    "EnsemblePenalty": CallbackRow(lambda: [EnsemblePenalty(rivals.disagreement, 2.0)], (rivals.PenaltyByHand,), False),
    "TRADES": CallbackRow(lambda: [trades()], (recipes.TRADESByHand,)),
    "TRADES, LOTOS": CallbackRow(lambda: [trades(), lotos()], (recipes.TRADESByHand, LOTOSWithFunctions)),
    "AWP": with_awp(list, recipes.Unattacked, reads_values=False),
    "AWP, TRADES": with_awp(lambda: [trades()], recipes.TRADESByHand),
    "AWP, AdversarialTraining": with_awp(lambda: [AdversarialTraining(recipes.ATTACK)], recipes.Attacked),
    "AWP, AdvEOAP": with_awp(lambda: [AdvEOAP(recipes.ATTACK, 0.2, 2.0)], recipes.EachMemberAttacked),
    "stacked": CallbackRow(
        lambda: [adversarial_training(), Clamp(), adveoap(), lotos(), monitor()],
        (ClampByHand, LOTOSWithFunctions, AdvEOAPByHand, AdversarialByHand),
    ),
}

ATTACKS = {
    "FGSM": lambda eps=0.1, **settings: FGSM(eps, **settings),
    "PGD": lambda eps=0.1, **settings: PGD(eps, steps=3, restarts=2, **settings),
    "PGD, every step": lambda eps=0.1, **settings: PGD(eps, steps=3, early_stop=False, **settings),
    "APGD": lambda eps=0.1, **settings: APGD(eps, steps=5, **settings),
    "APGD, targets": lambda eps=0.1, **settings: APGD(eps, steps=2, loss="margin", targets=2, **settings),
    "FAB": lambda eps=0.1, **settings: FAB(eps, steps=2, targets=2, **settings),
    "Square": lambda eps=0.1, **settings: Square(eps, queries=12, **settings),
    "AutoAttack": lambda eps=0.1, **settings: AutoAttack(eps, steps=2, targets=1, queries=4, **settings),
    "Triage": lambda eps=0.1, **settings: Triage(eps, **settings),
}
GRADIENT_ATTACKS = {name: build for name, build in ATTACKS.items() if name != "Square"}


def norms_of(name):
    return ["linf", "l2", "l1"] if name in (*ATTACKS, "Transfer") else ["linf", "l2"]


def transfer(eps=0.1, **settings):
    """With the model as its own surrogate, so that it fits the tests of the white-box attacks."""
    attack = ATTACKS["PGD"](eps, **settings)
    return lambda model, x, y: Transfer(attack, model)(model, x, y)


def wrapped(wrap):
    def build(eps=0.1, norm="linf", **settings):
        return wrap(PGD(eps, steps=3, norm=norm), **settings)

    return build


class Member(Function):
    def __init__(self, model):
        super().__init__(model, lambda net, x: net(x))
        self.weight = next(iter(getattr(model, "parameters", list)()), torch.nn.Parameter(torch.zeros(())))


def on_members(build):
    """A model that is no ensemble becomes both members of one."""

    def attack(model, x, y, **settings):
        if not any(isinstance(module, Ensemble) for module in getattr(model, "modules", list)()):
            model = Ensemble([Member(model), Member(model)], "vote")
        return build(**settings)(model, x, y)

    return lambda eps=0.1, **settings: partial(attack, eps=eps, **settings)


def in_pixels(eps=0.1, norm="linf", space=None, seed=0):
    attack = PGD(eps, steps=2, norm=norm, space=InputSpace(space.bounds) if space else None)
    return TorchAttack(lambda model, x, y: attack(model, x, y), eps=eps, norm=norm, space=space, seed=seed)


def on_one_pixel(eps=0.1, **settings):
    """A classifier is a segmenter of a single pixel."""
    attack = SEA(eps, steps=4, task=Segmentation(), **settings)

    def as_segmenter(net, x):
        return class_logits(net(x), len(x))[..., None]

    return lambda model, x, y: attack(Function(model, as_segmenter), x, y.reshape(len(y), 1))


NORM_BOUNDED_ATTACKS = ATTACKS | {
    "Transfer": transfer,
    "MORA": on_members(lambda **settings: MORA(steps=2, targets=1, **settings)),
    **{wrap.__name__: on_members(wrapped(wrap)) for wrap in (SummedLogits, RandomMember, DropOne)},
    "EOT": wrapped(partial(EOT, samples=2, transform=lambda x: x + 0.01 * torch.rand(()))),
    "BPDA": wrapped(BPDA),
    "WorstCase": lambda eps=0.1, norm="linf", **settings: WorstCase(
        [FGSM(eps, norm), Square(eps, 4, norm)], **settings
    ),
    "TorchAttack": in_pixels,
    "SEA": on_one_pixel,
    "a user's attack": lambda eps=0.1, **settings: users.OneStep(eps, **settings),
    "a user's task": lambda eps=0.1, **settings: PGD(eps, steps=3, task=users.LargestMargin(), **settings),
}


def nearest_within(eps=0.1, **settings):
    """The way to the nearest error, cut to a length of eps, so that it fits the tests of a budget."""

    def attack(model, x, y):
        found, space = MinimumNorm("linf", steps=10, **settings)(model, x, y), settings.get("space", InputSpace())
        distances = (space.to_pixels(found) - space.to_pixels(x)).flatten(1).abs().amax(dim=1)
        return torch.lerp(x.detach(), found, (eps / distances.detach()).clamp(max=1).view(-1, *[1] * (x.ndim - 1)))

    return attack


EVERY_ATTACK = NORM_BOUNDED_ATTACKS | {
    "MinimumNorm": nearest_within,
    "GeometricAttack": lambda eps=0.1, **settings: GeometricAttack(Brightness(eps), BoxSearch(20), **settings),
}


ACCURACIES = {
    "clean": CleanAccuracy,
    # So short that the result depends on each sample's random start.
    "pgd": lambda: AdversarialAccuracy(PGD(eps=0.16, steps=2, step_size=0.08)),
}

ENSEMBLE_METRICS = {
    "transfer": lambda: TransferRate(PGD(eps=0.16, steps=2, step_size=0.08)),
    "diversity": lambda: DiversityDecomposition(eps=0.1, pgd_steps=2),
}

SYMMETRY_METRICS = {
    "eta": lambda: EquivarianceError("C4"),
    "rotated": lambda: TransformedAccuracy("SO(2)", degrees=30, samples=2),
}

# Cheap enough to run beside every training setup.
MONITORED = ACCURACIES | ENSEMBLE_METRICS | SYMMETRY_METRICS | {"clever": lambda: CLEVER(1.0, batches=2, points=1)}


def strong_attacks():
    """In an order, and with radii, that let each one break some samples."""
    weak = PGD(0.05, steps=1, step_size=0.05)
    attacks = [EOT(weak, 2, degrees=10), RandomMember(weak), DropOne(weak), Square(0.12, 3), MORA(0.1, 1, targets=1)]
    return WorstCase([*attacks, AutoAttack(0.5, "l2", steps=1, targets=1, queries=3)])


def masking_checks():
    checks = MaskingChecks(PGD(eps=0.1, steps=3), queries=3, tolerance=1)
    checks._weaker["members"].steps = 2  # as short as the other attacks here
    return checks


METRICS = MONITORED | {
    "strong": lambda: AdversarialAccuracy(strong_attacks()),
    "triage": lambda: AdversarialAccuracy(eps=0.1),
    "curve": lambda: AccuracyCurve(PGD(eps=0.16, steps=2, step_size=0.08), [0, 0.1, 0.16]),
    "distance": lambda: AdversarialDistance(steps=10),
    "masking": masking_checks,
    "corrupted": lambda: CorruptionAccuracy(severities=[5]),
    "geometric": lambda: GeometricRobustness(Affine(degrees=40), BoxSearch(150)),
    "own": users.ConfidenceUnderAttack,
    "f1": lambda: UnderAttack(MulticlassF1Score(CLASSES), PGD(eps=0.16, steps=2, step_size=0.08)),
    "auroc": lambda: UnderAttack(MulticlassAUROC(CLASSES), PGD(eps=0.16, steps=2, step_size=0.08)),
    "moved": lambda: UnderTransform(MulticlassAccuracy(CLASSES, 2, "micro"), "SO(2)", degrees=30, samples=2),
}

# Their `update` takes (preds, target). tests/metrics/test_displacement.py holds them to what applies.
PLAIN_METRICS = {"ADE": ADE, "FDE": FDE}


def module_class(*bases):
    return type("Module", bases, {})
