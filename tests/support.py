"""Tiny models, data and trainers."""

import copy
import functools
import random
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
from lightning.fabric.utilities import registry
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

ROOT = Path(__file__).parent.parent
CLASSES = 4

# Each new Trainer reads the metadata of every installed package, which takes as long as a tiny fit.
registry.entry_points = functools.cache(registry.entry_points)


def small_cnn():
    return nn.Sequential(
        nn.Conv2d(1, 4, 3, padding=1), nn.BatchNorm2d(4), nn.Tanh(), nn.Flatten(), nn.Linear(4 * 16, CLASSES)
    )


def samples(count, seed=0):
    """Noisy copies of one pattern for each class."""
    patterns = torch.rand(CLASSES, 1, 4, 4, generator=torch.Generator().manual_seed(99))
    generator = torch.Generator().manual_seed(seed)
    y = torch.randint(CLASSES, (count,), generator=generator)
    return 0.5 * patterns[y] + 0.5 * torch.rand(count, 1, 4, 4, generator=generator), y


def loader(count=56, batch_size=8, seed=0, **settings):
    return DataLoader(TensorDataset(*samples(count, seed)), batch_size, **settings)


_fitted_states = {}


def fitted(model, steps=40):
    """Hundreds of tests start from the same few models, so each of those is trained once."""
    known = (Plain, nn.ModuleList, nn.Sequential, nn.Conv2d, nn.BatchNorm2d, nn.Tanh, nn.Flatten, nn.Linear)
    if not all(type(module) in known and module.training for module in model.modules()):
        return _fit(model, steps)
    key = repr(model), steps, *map(_contents, model.state_dict().values())
    if key not in _fitted_states:
        _fitted_states[key] = weights(_fit(model, steps))
    model.float().load_state_dict(_fitted_states[key])
    return model


def _fit(model, steps):
    """The same model on every processor.

    A bias before BatchNorm has no gradient but rounding, which in float32 is large enough for Adam to follow.
    """
    x, y = samples(64)
    optimizer = torch.optim.Adam(model.double().parameters(), 0.02)
    for _ in range(steps):
        nn.functional.cross_entropy(model(x.double()), y).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.float()


class Steps:
    """An ordinary two-member module, for either Lightning package."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(1)
        self.nets = nn.ModuleList([small_cnn(), small_cnn()])

    def forward(self, x):
        return torch.stack([net(x) for net in self.nets]).mean(dim=0)

    def loss(self, batch, batch_idx):
        x, y = batch
        return nn.functional.cross_entropy(self(x), y)

    def training_step(self, batch, batch_idx):
        return self.loss(batch, batch_idx)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.9)


class EvaluationSteps:
    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self(batch[0])

    def test_step(self, batch, batch_idx, dataloader_idx=0):
        self(batch[0])


class TrainOnly(Steps, pl.LightningModule):
    pass


class Plain(EvaluationSteps, TrainOnly):
    pass


def make_trainer(*callbacks, package=pl, **settings):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    saves = any(isinstance(callback, package.callbacks.Checkpoint) for callback in callbacks)
    defaults = {"accelerator": "cpu", "max_epochs": 1, "enable_checkpointing": saves, **quiet}
    return package.Trainer(callbacks=list(callbacks), **(defaults | settings))


def torchrun_options(nodes=1):
    """For two ranks in all, which meet at a free port on loopback."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    return [f"--nnodes={nodes}", f"--nproc-per-node={2 // nodes}", "--master-addr=127.0.0.1", f"--master-port={port}"]


def run_on_two_ranks(module, folder, nodes=1):
    """What each rank of `python -m module folder` saved. Each node is a torchrun of its own."""
    torchrun = [sys.executable, "-m", "torch.distributed.run", *torchrun_options(nodes)]

    def launch(node):
        command = [*torchrun, f"--node-rank={node}", "-m", module, folder]
        return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=900)

    with ThreadPoolExecutor(nodes) as pool:
        for run in pool.map(launch, range(nodes)):
            assert run.returncode == 0, run.stderr[-6000:]
    return [torch.load(folder / f"rank{rank}.pt", weights_only=True) for rank in (0, 1)]


def weights(module):
    return copy.deepcopy(module.state_dict())


def assert_same(actual, expected, atol=0.0):
    torch.testing.assert_close(actual, expected, rtol=0, atol=atol)


def largest_gap(first, second):
    return max((first[name] - second[name]).abs().max().item() for name in first)


def _contents(tensor):
    return tensor.dtype, tensor.shape, tensor.double().numpy().tobytes()


def trace_of(model, *tensors):
    """Everything that an attack or a metric must leave alone, as a value that can be compared."""
    return {
        "state": {name: _contents(value) for name, value in model.state_dict().items()},
        "identity": [id(tensor) for tensor in (*model.parameters(), *model.buffers())],
        "strides": [parameter.stride() for parameter in model.parameters()],
        "modes": [module.training for module in model.modules()],
        "hooks": [(len(m._forward_hooks), len(m._forward_pre_hooks)) for m in model.modules()],
        "grads": [None if p.grad is None else p.grad.tolist() for p in model.parameters()],
        "requires_grad": [tensor.requires_grad for tensor in (*model.parameters(), *tensors)],
        "random": (torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()),
        "numpy position": np.random.get_state()[2],
        "batch": [tensor.tolist() for tensor in tensors],
    }


def dense_matrix(layer, input_shape):
    """The layer's own forward pass on every unit input, less its output at zero. One row for each input."""
    layer = copy.deepcopy(layer).double().eval()
    size = torch.Size(input_shape).numel()
    with torch.no_grad():
        outputs = layer(torch.cat([torch.zeros(1, size), torch.eye(size)]).double().view(-1, *input_shape)).flatten(1)
    return outputs[1:] - outputs[0]


def true_norm(layer, input_shape):
    return torch.linalg.svdvals(dense_matrix(layer, input_shape))[0].item()


def flat(key, result):
    """A metric's result under the keys that the monitor logs."""
    if isinstance(result, dict):
        return {f"{key}/{name}": value.item() for name, value in result.items()}
    return {key: result.item()}


class Function(nn.Module):
    """A module whose forward pass is `function(inner, x)`."""

    def __init__(self, inner, function):
        super().__init__()
        self.inner, self.function = inner, function

    def forward(self, x):
        return self.function(self.inner, x)


def counting(model):
    """The model, and a list that receives the batch size of each of its passes."""
    sizes = []
    return Function(model, lambda net, x: sizes.append(len(x)) or net(x)), sizes


def survivors(attack, model, x, y):
    return (model(x).argmax(dim=1) == y) & (model(attack(model, x, y)).argmax(dim=1) == y)


def outcomes_of(report):
    """A report's dict without the facts of its run, to compare up to rounding."""

    def loosened(value):
        if isinstance(value, dict):
            return {key: loosened(entry) for key, entry in value.items() if key not in ("run", "bytes")}
        if isinstance(value, list):
            return list(map(loosened, value))
        return Close(value) if isinstance(value, float) else value

    return loosened(report)


class Close(float):
    def __eq__(self, other):
        return other is not None and float(self) == pytest.approx(float(other), rel=1e-3, abs=1e-4)


class Flat(torch.autograd.Function):
    """The identity, with a gradient of zero that nothing can pass through."""

    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, gradient: 0 * gradient)
