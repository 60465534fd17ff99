"""Models that hide their gradients, and ensembles. Run: python -m benchmarks.masked_models

"Plain PGD" is torchattacks' PGD-20 on the model's own gradients, as the masking checks run it. The goals: where it
overrates a model, the checks flag that; and `AdversarialAccuracy(PGD(eps))` is within 2 points of the model without the
trick, and of MORA on an ensemble.
"""

import argparse
import copy
import warnings
from collections.abc import Callable

from torch import Tensor, nn
from torch.ao import quantization
from torchmetrics import Metric

from benchmarks.common import describe_machine
from benchmarks.small_models import fashion_images, small_cnn
from lightning_robust import Ensemble, RobustnessWarning
from lightning_robust.attacks import MORA, PGD, Attack, AutoAttack, TorchAttack
from lightning_robust.metrics import AdversarialAccuracy, MaskingChecks


class Step(nn.Module):
    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x)


class Bench:
    def __init__(self, samples: int) -> None:
        x, y = fashion_images(samples)
        self._batches = list(zip(x.split(500), y.split(500), strict=True))

    def measure(self, metric: Metric, model: nn.Module) -> Metric:
        for x, y in self._batches:
            metric.update(model, x, y)
        return metric

    def report(self, name: str, model: nn.Module, eps: float, attacks: dict[str, Attack]) -> None:
        plain = TorchAttack("PGD", eps=eps, alpha=eps / 4, steps=20)
        checks = self.measure(MaskingChecks(plain), model)
        shares = checks.compute()
        found = ", ".join(f"{key} {shares[key]:.1%}" for key in checks.findings()) or "none"
        print(f"{name}, eps {eps}: clean {shares['clean']:.1%}, plain PGD {shares['white_box']:.1%}; findings: {found}")
        for label, attack in attacks.items():
            print(f"  {label}: {self.measure(AdversarialAccuracy(attack), model).compute():.1%}", flush=True)


def quantised(net: nn.Module) -> nn.Module:
    wrapper = quantization.QuantWrapper(copy.deepcopy(net))
    wrapper.qconfig = quantization.get_default_qconfig()
    quantization.prepare(wrapper, inplace=True)(fashion_images(500)[0])
    return quantization.convert(wrapper)


def tricks(bench: Bench, eps: float = 0.03) -> None:
    net, attacks = small_cnn(), {"PGD": PGD(eps)}
    bench.report("no trick", net, eps, attacks | {"AutoAttack": AutoAttack(eps)})
    models = {
        "logits x 1,000": nn.Sequential(net, Step(lambda z: 1000 * z)),
        "the softmax of those": nn.Sequential(net, Step(lambda z: (1000 * z).softmax(dim=1))),
        "rounding to 8 bits": nn.Sequential(Step(lambda x: (255 * x).round() / 255), net),
        "a detached branch": nn.Sequential(net, Step(lambda z: 2 * z.detach() - z)),
        "quantised to int8": quantised(net),
    }
    for name, model in models.items():
        bench.report(name, model, eps, attacks)


def ensembles(bench: Bench, kind: str, training_eps: float, eps: float) -> None:
    members = [small_cnn(training_eps, seed) for seed in range(3)]
    for combine in ("probabilities", "vote"):
        bench.report(f"3 {kind} CNNs, {combine}", Ensemble(members, combine), eps, {"PGD": PGD(eps), "MORA": MORA(eps)})


def main() -> None:
    parts = {
        "tricks": tricks,
        "plain": lambda bench: ensembles(bench, "plain", 0, 0.05),
        "adversarial": lambda bench: ensembles(bench, "adversarially trained", 0.1, 0.1),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=500)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    options = parser.parse_args()
    warnings.simplefilter("ignore", RobustnessWarning)  # the findings are printed
    print(describe_machine())
    for part in options.parts:
        parts[part](Bench(options.samples))


if __name__ == "__main__":
    main()
