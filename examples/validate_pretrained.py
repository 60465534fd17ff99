"""Validate a pretrained model, or a video model. Run: python examples/validate_pretrained.py --model resnet18

"resnet18" needs timm and "vit" transformers, and both download their weights. The photos are crops of scikit-learn's
two samples, and their classes are what the model says of them. "video" is a small net that is trained on the spot.
"""

import argparse
from collections.abc import Callable

import torch
from sklearn.datasets import load_digits, load_sample_images
from torch import Tensor, nn

from lightning_robust import InputSpace
from lightning_robust.geometric import Affine, BoxSearch, Brightness, Compose, Transform, validate

Case = tuple[nn.Module, Tensor, Tensor, Transform]
FRAMES, FRAME_SIZE = 8, 24


def photos(count: int) -> Tensor:
    """Square crops from left to right, at 224 pixels."""
    both = torch.stack([torch.tensor(photo) for photo in load_sample_images().images]).permute(0, 3, 1, 2) / 255
    height, width = both.shape[2:]
    lefts = torch.linspace(0, width - height, (count + 1) // 2).long()
    crops = torch.cat([both[..., left : left + height] for left in lefts])[:count]
    return nn.functional.interpolate(crops, 224, mode="bilinear", antialias=True).clamp(0, 1)


def on_photos(model: nn.Module, space: InputSpace, count: int, degrees: float = 10) -> Case:
    x = space.from_pixels(photos(count))  # normalised, as a data loader would give them
    with torch.no_grad():
        outputs = map(model.eval(), x.split(1))
        y = torch.cat([getattr(output, "logits", output).argmax(dim=1) for output in outputs])
    return model, x, y, Affine(degrees, space=space)


def resnet18(count: int) -> Case:
    import timm

    space = InputSpace(mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225))
    return on_photos(timm.create_model("resnet18.a1_in1k", pretrained=True), space, count)


def vit(count: int) -> Case:
    import transformers

    model = transformers.AutoModelForImageClassification.from_pretrained("google/vit-base-patch16-224")
    return on_photos(model, InputSpace(mean=(0.5, 0.5, 0.5), std=(0.5, 0.5, 0.5)), count, degrees=1)


def moving_digits(digits: Tensor) -> tuple[Tensor, Tensor]:
    """Clips of shape `(1, FRAMES, height, width)`. The class is where the digit goes: up, left, down or right."""
    ways = torch.randint(4, (len(digits),))
    canvas = nn.functional.pad(digits, [(FRAME_SIZE - 8) // 2] * 4)
    upwards = torch.stack([canvas.roll(FRAMES // 2 - frame, dims=1) for frame in range(FRAMES)], dim=1)
    return torch.stack([clip.rot90(int(way), (1, 2)) for clip, way in zip(upwards, ways, strict=True)])[:, None], ways


def video(count: int) -> Case:
    torch.manual_seed(0)
    x, y = moving_digits(torch.tensor(load_digits().images, dtype=torch.float32) / 16)
    model = nn.Sequential(
        *(nn.Conv3d(1, 8, 3, stride=(1, 2, 2)), nn.ReLU(), nn.Conv3d(8, 16, 3), nn.ReLU()),
        *(nn.AdaptiveMaxPool3d(1), nn.Flatten(), nn.Linear(16, 4)),
    )
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for clips, ways in zip(x[:1280].split(16), y[:1280].split(16), strict=True):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(clips), ways).backward()
        optimizer.step()
    return model, x[1280:][:count], y[1280:][:count], Compose([Affine(degrees=30), Brightness(0.1)])


CASES: dict[str, Callable[[int], Case]] = {"resnet18": resnet18, "vit": vit, "video": video}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=CASES, default="resnet18")
    parser.add_argument("--inputs", type=int, default=4)
    parser.add_argument("--max-queries", type=int, default=1000)
    parser.add_argument("--plot", help="a file for a picture of the input with the lowest margin; needs matplotlib")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    model, x, y, transform = CASES[options.model](options.inputs)
    model, x, y = model.to(options.device), x.to(options.device), y.to(options.device)

    result = validate(model, x, y, transform, BoxSearch(options.max_queries))

    print(result)
    for verdict, margin, worst in zip(result.verdicts, result.margins, result.parameters, strict=True):
        where = ", ".join(f"{name} {value:.3f}" for name, value in zip(transform.names, worst, strict=True))
        print(f"{verdict:8}margin {margin:6.2f} at {where}")
    if options.plot:
        result.plot(model, x, y, int(result.margins.argmin()))[0].savefig(options.plot)


if __name__ == "__main__":
    main()
