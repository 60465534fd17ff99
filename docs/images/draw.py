"""Draw the pictures of the README and the paper pages. Run: python docs/images/draw.py [NAME ...]

It needs the extra `examples`. The picture "report" also needs `chromium` on the PATH.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import matplotlib
import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.colors import CenteredNorm
from matplotlib.figure import Figure
from torch import Tensor, nn

from lightning_robust.attacks import PGD
from lightning_robust.data import DigitsDataModule
from lightning_robust.ensembles import adveoap_loss, lotos_penalty
from lightning_robust.geometric import Affine, HolderSearch, hilbert_cells
from lightning_robust.nets import GroupPool, LiftingConv
from lightning_robust.spectral import LayerOperator
from lightning_robust.symmetry import soften

HERE = Path(__file__).resolve().parent
README = HERE.parents[1] / "README.md"
MEMBER_COLOURS = ["#0072b2", "#e69f00", "#009e73"]
REPORT_WINDOW = "1040,1114"
CHROMIUM_FLAGS = [
    *("--headless", "--hide-scrollbars", "--disable-gpu", "--disable-quic", "--no-first-run"),
    *("--disable-background-networking", "--disable-component-update", "--disable-sync"),
]


def report(path: Path) -> None:
    """A screenshot of the top of the page that the README's first example writes."""
    example = re.search(r"```python\n(.*?)```", README.read_text("utf-8"), re.DOTALL)[1]
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([sys.executable, "-c", f"import torch\ntorch.manual_seed(0)\n{example}"], cwd=folder, check=True)
        # Chromium's sandbox does not start as root, as in most containers. The page is ours, and has no scripts.
        options = [*CHROMIUM_FLAGS, *["--no-sandbox"] * (os.geteuid() == 0), f"--user-data-dir={folder}/profile"]
        shot = [f"--window-size={REPORT_WINDOW}", f"--screenshot={path}", Path(folder, "audit/report.html").as_uri()]
        subprocess.run(["chromium", "--log-level=3", *options, *shot], check=True)


@torch.no_grad()
def equivariant_architectures(path: Path) -> None:
    letter = torch.zeros(1, 1, 24, 24)
    letter[..., 4:20, 6:10] = letter[..., 4:8, 6:19] = letter[..., 11:14, 6:16] = 1
    lifting, pool = LiftingConv(1, 1, kernel_size=5, group="C4"), GroupPool(group="C4")
    upright = lifting(letter)[0]
    figure = Figure(figsize=(9, 3.7), layout="constrained")
    for row, axes in enumerate(figure.subplots(2, 6)):
        x = letter.rot90(row, (2, 3))
        field = lifting(x)
        axes[0].imshow(x[0, 0], cmap="Greys")
        for ax, feature_map in zip(axes[1:], [*field[0], pool(field)[0, 0]], strict=True):
            show_signed(ax, feature_map, limit=field.abs().max())
        hide_ticks(axes[0])
        axes[0].set_ylabel(["Upright", "Rotated by 90°"][row], fontsize=11)
        titles = ["Input", *(f"Kernel at {90 * channel}°" for channel in range(4)), "GroupPool"]
        for ax, title in zip(axes, titles, strict=True):
            ax.set_title(title if row == 0 else "", fontsize=11)
        for channel, ax in enumerate(axes[1:5]):
            # The label follows from the data, so that the picture cannot claim a match that is not there.
            rotated_back = field[0, channel].rot90(-row)
            (match,) = (index for index in range(4) if torch.allclose(upright[index], rotated_back, atol=1e-5))
            ax.set_xlabel("ABCD"[match] + ", rotated" * row, fontsize=11)
        axes[5].set_xlabel("Maximum" + ", rotated" * row, fontsize=11)
    figure.savefig(path)


@torch.no_grad()
def soft_equivariance(path: Path) -> None:
    rows, columns = torch.meshgrid(*[torch.linspace(-1, 1, 9)] * 2, indexing="ij")
    stripes = torch.cos(5 * (0.9 * columns + 0.45 * rows) + 0.6) * torch.exp(-1.2 * (rows**2 + columns**2))
    figure = Figure(figsize=(9, 2.6), layout="constrained")
    for ax, max_error in zip(figure.subplots(1, 5), [None, 1.0, 0.5, 0.2, 0], strict=True):
        conv = nn.Conv2d(1, 1, 9)
        conv.weight.copy_(stripes)
        if max_error is not None:
            soften(nn.Sequential(conv), "C4", max_error=max_error)
        kernel = conv.weight[0, 0]
        change = max((kernel.rot90(quarters) - kernel).norm() for quarters in (1, 2, 3)) / kernel.norm()
        show_signed(ax, kernel, limit=kernel.abs().max())
        ax.set_title("Unconstrained" if max_error is None else f"max_error={max_error}", fontsize=11)
        ax.set_xlabel(f"{change:.0%}", fontsize=11)
    figure.supxlabel("The most that a rotation by 90°, 180° or 270° changes the kernel, relative to its norm", size=11)
    figure.savefig(path)


def lotos(path: Path) -> None:
    mal = 0.4
    layers = [nn.Linear(2, 2, bias=False) for _ in range(2)]
    for layer, angle in zip(layers, torch.tensor([30.0, 50.0]).deg2rad(), strict=True):
        rotation = torch.tensor([[angle.cos(), angle.sin()], [-angle.sin(), angle.cos()]])
        layer.weight.data = torch.diag(torch.tensor([1.0, 0.3])) @ rotation

    def top_vectors() -> list[Tensor]:
        return [torch.linalg.svd(layer.weight.detach()).Vh[:1] for layer in layers]

    @torch.no_grad()
    def show_gains(ax: Axes, title: str) -> None:
        angles = torch.linspace(0, 2 * torch.pi, 361)
        directions = torch.stack([angles.cos(), angles.sin()], dim=1)
        for layer, (vector,), name, colour in zip(layers, top_vectors(), "AB", MEMBER_COLOURS, strict=False):
            top = torch.atan2(vector[1], vector[0]).item() % torch.pi
            ax.plot(angles, layer(directions).norm(dim=1), color=colour, label=f"Gain of member {name}")
            ax.plot([top, top], [0, 1], "--", color=colour, label=f"Top direction of {name}")
        ax.plot(angles, torch.full_like(angles, mal), ":", color="black", label=f"mal={mal}")
        gain = layers[0](top_vectors()[1]).norm()
        ax.set(xticks=[], yticks=[], ylim=(0, 1), title=f"{title}\nA's gain in B's top direction: {gain:.2f}")

    figure = Figure(figsize=(9, 3.9), layout="constrained")
    before, after = figure.subplots(1, 2, subplot_kw={"projection": "polar"})
    show_gains(before, "Before")
    operators = [LayerOperator(layer, (2,)) for layer in layers]
    optimizer = torch.optim.SGD([layer.weight for layer in layers], lr=0.005)
    for _ in range(500):
        optimizer.zero_grad()
        lotos_penalty([operators], [top_vectors()], mal).backward()
        optimizer.step()
        for layer in layers:  # with no task to learn, a layer could escape the penalty by shrinking
            layer.weight.data /= torch.linalg.matrix_norm(layer.weight.data, 2)
    show_gains(after, "After the LOTOS penalty")
    figure.legend(*before.get_legend_handles_labels(), loc="outside center right", frameon=False)
    figure.savefig(path)


def adveoap(path: Path) -> None:
    digit, attack, data = 3, PGD(eps=0.1, steps=3, early_stop=False), DigitsDataModule()
    wrong = [label for label in range(10) if label != digit]
    x, y = whole(data.test_dataloader())
    x, y = x[y == digit], y[y == digit]
    objectives = {"Each member trained against its own attack": (0.0, 0.0), "With AdvEOAP's regulariser": (0.5, 10.0)}
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    axes = figure.subplots(1, 2, sharey=True)
    for ax, (title, weights) in zip(axes, objectives.items(), strict=True):
        torch.manual_seed(0)
        members = nn.ModuleList(small_net() for _ in range(3))

        def attacked_logits(x: Tensor, y: Tensor, members: nn.ModuleList = members) -> Tensor:
            return torch.stack([member(attack(member, x, y)) for member in members])

        train(members, lambda x, y, weights=weights: adveoap_loss(attacked_logits(x, y), y, *weights))
        shares = attacked_logits(x, y).detach()[..., wrong].softmax(dim=2).mean(dim=1).numpy()
        for index, colour in enumerate(MEMBER_COLOURS):
            ax.bar(np.arange(9) + 0.28 * (index - 1), shares[index], 0.28, color=colour, label=f"Member {index + 1}")
        ax.set(title=title, xlabel=f"Wrong class, for attacked images of a {digit}")
        ax.set_xticks(range(9), wrong)
    axes[0].set_ylabel("Mean share among wrong classes")
    axes[0].legend(frameon=False)
    figure.savefig(path)


def holder_validation(path: Path) -> None:
    model, transform, resolution = small_net(), Affine(degrees=15, translate=(0.06, 0)), 4
    train(model, lambda x, y: nn.functional.cross_entropy(model(x), y))
    corner = torch.tensor([15, 0.06])

    @torch.no_grad()
    def margins(image: Tensor, label: Tensor, points: Tensor) -> Tensor:
        logits = model(transform.apply(image.expand(len(points), -1, -1, -1), points))
        return logits[:, label] - logits.index_fill(1, label, -torch.inf).amax(dim=1)

    side = torch.linspace(-1, 1, 61)
    grid = torch.cartesian_prod(side, side) * corner

    def is_instructive(image: Tensor, label: Tensor) -> bool:
        """It has a small region of errors, away from the edge where the curve starts and ends."""
        errors = (margins(image, label, grid) <= 0).view(len(side), -1)
        return 0.01 < errors.float().mean() < 0.06 and not errors[:, 0].any()

    samples = zip(*whole(DigitsDataModule().test_dataloader()), strict=True)
    image, label = next(sample for sample in samples if is_instructive(*sample))
    queries = []

    def recorded(points: Tensor) -> Tensor:
        queries.extend(points)
        return margins(image, label, points)

    result = HolderSearch().run(recorded, -corner, corner)
    cells = torch.from_numpy(hilbert_cells(np.arange(4**resolution), 2, resolution))
    curve = ((2 * cells + 1) / 2**resolution - 1) * corner

    figure = Figure(figsize=(10, 3.5), layout="constrained")
    folded, unfolded, searched = figure.subplots(1, 3)
    surface = margins(image, label, grid).view(len(side), -1).T
    axes_values = side * corner[0], side * corner[1] * 100
    for ax in (folded, searched):
        mesh = ax.pcolormesh(*axes_values, surface, cmap="RdBu", norm=CenteredNorm(), alpha=0.7)
        ax.contour(*axes_values, surface, [0], colors="#b2182b")
        ax.set(xlabel="Rotation, degrees", ylabel="Shift, % of the width")
    figure.colorbar(mesh, ax=searched, label="Margin (below 0: misclassified)")
    folded.plot(curve[:, 0], curve[:, 1] * 100, color="black", linewidth=0.8)
    folded.set_title("1. A curve fills the range", pad=10)
    unfolded.plot(torch.linspace(0, 1, len(curve)), margins(image, label, curve), color="black", linewidth=0.8)
    unfolded.axhline(0, color="#b2182b")
    unfolded.set(xlabel="Position on the curve", ylabel="Margin")
    unfolded.set_title("2. The margin along the curve", pad=10)
    searched.plot(*(torch.stack(queries) * torch.tensor([1, 100])).T, "k.", clip_on=False)
    searched.plot(result.point[0], result.point[1] * 100, "*", color="gold", mec="black", ms=16, clip_on=False)
    searched.set_title(f"3. Verdict: {result.verdict}, {result.queries} queries", pad=10)
    figure.savefig(path)


def small_net() -> nn.Module:
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))


def train(model: nn.Module, loss: Callable[[Tensor, Tensor], Tensor]) -> None:
    optimizer, batches = torch.optim.Adam(model.parameters(), lr=0.01), list(DigitsDataModule().train_dataloader())
    for x, y in batches * 12:
        optimizer.zero_grad()
        loss(x, y).backward()
        optimizer.step()


def whole(loader: torch.utils.data.DataLoader) -> tuple[Tensor, Tensor]:
    inputs, labels = zip(*loader, strict=True)
    return torch.cat(inputs), torch.cat(labels)


def show_signed(ax: Axes, values: Tensor, limit: Tensor) -> None:
    ax.imshow(values, cmap="RdBu_r", vmin=-limit, vmax=limit)
    hide_ticks(ax)


def hide_ticks(ax: Axes) -> None:
    ax.set(xticks=[], yticks=[])


PICTURES = {
    draw.__name__.replace("_", "-"): draw
    for draw in (report, equivariant_architectures, soft_equivariance, lotos, adveoap, holder_validation)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"by default all of {', '.join(PICTURES)}")
    parser.add_argument("--out", type=Path, default=HERE, help="the folder")
    options = parser.parse_args()
    if unknown := set(options.names) - PICTURES.keys():
        parser.error(f"there is no picture {', '.join(sorted(unknown))}; choose from {', '.join(PICTURES)}")
    options.out.mkdir(parents=True, exist_ok=True)
    for name in options.names or PICTURES:
        torch.manual_seed(0)
        path = options.out.resolve() / f"{name}.png"
        with matplotlib.rc_context({"savefig.dpi": 120, "figure.constrained_layout.h_pad": 0.08}):
            PICTURES[name](path)
        print(path)


if __name__ == "__main__":
    main()
