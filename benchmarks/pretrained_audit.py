"""The one-line audit of a ResNet-18, against torchattacks' PGD-20. Run: python -m benchmarks.pretrained_audit

The audit is the whole command in a fresh process, with its start and its report. The peer's time is that of its attack
alone. The goals are at most 5 times as long, and under 3 GB. It downloads the model, and needs Linux.

Without `--photos`, the images are crops of the photos that scikit-learn and matplotlib ship. They are chosen to be
costly: the model is surest of them, so the search over rotations runs longest, and its own answers serve as labels, so
that none is wrong from the start.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import timm
import torch
import torchattacks
from matplotlib.cbook import get_sample_data
from PIL import Image
from sklearn.datasets import load_sample_images
from torch import nn
from torchvision import transforms

from benchmarks.common import describe_machine, describe_ratio, in_fresh_process, time_interleaved
from lightning_robust.audit import Report

MODEL, EPS = "timm/resnet18.a1_in1k", 4 / 255
CROPS_FOR_EACH_IMAGE, PEERS_BATCH = 5, 10


def model_and_transform() -> tuple[nn.Module, transforms.Compose]:
    """Of pixels in [0, 1]."""
    net = timm.create_model(f"hf_hub:{MODEL}", pretrained=True)
    *to_pixels, normalise = timm.data.create_transform(**timm.data.resolve_model_data_config(net)).transforms
    return nn.Sequential(normalise, net).eval(), transforms.Compose(to_pixels)


@torch.no_grad()
def write_images(folder: Path, count: int, photos: Path | None) -> None:
    torch.manual_seed(0)
    shipped = [*load_sample_images().filenames, get_sample_data("grace_hopper.jpg", asfileobj=False)]
    sources = [Image.open(path).convert("RGB") for path in (sorted(photos.iterdir()) if photos else shipped)]
    (model, transform), crop = model_and_transform(), transforms.RandomResizedCrop(256, scale=(0.15, 1))
    crops = [crop(sources[number % len(sources)]) for number in range(CROPS_FOR_EACH_IMAGE * count)]
    leads = [-model(transform(image)[None])[0].topk(2).values.diff().item() for image in crops]
    for number in sorted(range(len(crops)), key=leads.__getitem__)[-count:]:
        crops[number].save(folder / f"{number}.png")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=100)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--photos", type=Path, help="A folder of photos to take the crops from")
    options = parser.parse_args()
    with TemporaryDirectory() as name:
        (images := Path(name, "photos")).mkdir()
        in_fresh_process(write_images, images, options.images, options.photos)
        model, transform = model_and_transform()
        x = torch.stack([transform(Image.open(path)) for path in sorted(images.iterdir())])
        with torch.no_grad():
            batches = [(batch, model(batch).argmax(dim=1)) for batch in x.split(PEERS_BATCH)]
        peer, peaks = torchattacks.PGD(model, EPS, EPS / 4, steps=20), []

        def run_command() -> None:
            words = ["audit", MODEL, "--data", images, "--eps", "4/255", "--out", Path(name, "audit")]
            process = subprocess.Popen([sys.executable, "-m", "lightning_robust", *words])
            _, status, usage = os.wait4(process.pid, 0)
            assert status == 0
            peaks.append(usage.ru_maxrss * 1024 / 1e9)

        runs = {"peer": lambda: [peer(*batch) for batch in batches], "audit": run_command}
        seconds = time_interleaved(runs, options.rounds)
        queries = [sample["geometric"]["queries"] for sample in Report.load(Path(name, "audit")).to_dict()["samples"]]
    print(describe_machine())
    print(", ".join(f"{name}: {min(times):.0f} to {max(times):.0f} s" for name, times in seconds.items()))
    print(f"The audit takes {describe_ratio(seconds['audit'], seconds['peer'])} as long, in {max(peaks):.2f} GB.")
    print(f"Its search over rotations made {sum(queries) / len(queries):.0f} queries for each image.")


if __name__ == "__main__":
    main()
