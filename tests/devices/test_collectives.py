"""With parameters on the CPU, as under FSDP2's `CPUOffloadPolicy`, our collectives go where the process group is."""

from types import SimpleNamespace

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import Shard

from lightning_robust.attacks import FGSM
from lightning_robust.callbacks import AdversarialTraining, SoftEquivariance, SpectralClip
from lightning_robust.core.collectives import collective_device, copy_from_first_rank
from lightning_robust.core.lockstep import lockstep, on_any_rank
from lightning_robust.core.sharding import whole
from tests.support import Plain, assert_same, loader, make_trainer, weights


@pytest.fixture
def sent(sim, monkeypatch):
    """Stands in for NCCL, as the first of two ranks whose partner adds nothing. Holds what was sent."""
    messages = []

    def send(tensor, *_, **__):
        assert tensor.device == sim, "No backend type associated with device type cpu"
        messages.append(tensor)

    stand_ins = {
        "is_initialized": lambda: True,
        "get_backend_config": lambda group=None: "sim:nccl",
        "get_rank": lambda group=None: 0,
        "get_world_size": lambda group=None: 2,
        "broadcast": send,
        "all_reduce": send,
        "all_gather_object": lambda values, value, group=None: values.__setitem__(slice(None), [value] * 2),
    }
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(dist, name, stand_in)
    return messages


@pytest.mark.parametrize(
    ("backends", "preferred", "expected"),
    [
        ("cuda:nccl", "cpu", "cuda"),
        ("cuda:nccl", "cuda:1", "cuda:1"),
        ("cpu:gloo,cuda:nccl", "cpu", "cpu"),
        ("cpu:gloo,cuda:gloo", "mps", "cpu"),
    ],
)
def test_the_choice_of_device(monkeypatch, backends, preferred, expected):
    monkeypatch.setattr(dist, "get_backend_config", lambda group: backends)
    assert collective_device(torch.device(preferred)) == torch.device(expected)


def test_one_message_carries_any_dtypes_layouts_and_devices(sim, sent, monkeypatch):
    def tensors():
        image = torch.randn(2, 3, 2, 2).contiguous(memory_format=torch.channels_last)
        odd = [torch.randn(3).bfloat16(), torch.randn(7) > 0, torch.randn(()).double(), torch.randn(4, 2).to(sim)[:, 1]]
        return [*odd, image.requires_grad_()]

    first, second = tensors(), tensors()
    pending = second[-1].square().sum()
    copy_from_first_rank(first)
    (message,) = sent
    monkeypatch.setattr(dist, "get_rank", lambda group: 1)
    monkeypatch.setattr(dist, "broadcast", lambda tensor, *_: tensor.copy_(message))
    copy_from_first_rank(second)
    assert_same([tensor.cpu() for tensor in second], [tensor.cpu() for tensor in first])
    pending.backward()


def test_callbacks_and_batch_norm(sent, monkeypatch):
    def trained():
        callbacks = SpectralClip(0.5, batch_norm="paired"), SoftEquivariance("C4", softness=0.3)
        make_trainer(*callbacks).fit(module := Plain(), loader(8))
        return weights(module)

    monkeypatch.setattr(pl.LightningModule, "log", lambda *_, **__: None)
    alone = trained()
    monkeypatch.setattr(pl.Trainer, "world_size", 2)
    assert_same(trained(), alone)
    assert {message.dtype for message in sent} == {torch.uint8, torch.int64, torch.float64}


def test_logs_that_are_averaged_over_ranks(sim, monkeypatch):
    logged = []
    monkeypatch.setattr(pl.LightningModule, "log", lambda _, key, value, **given: logged.append((value, given)))
    callbacks = AdversarialTraining(FGSM(0.01)), SoftEquivariance("C4", softness=0.3)

    class MovesOnlyItsRootDevice(Plain):
        def on_train_batch_end(self, *_):
            if self.trainer.is_last_batch:
                self.trainer.strategy._root_device = sim

    make_trainer(*callbacks, strategy=pl.strategies.SingleDeviceStrategy()).fit(MovesOnlyItsRootDevice(), loader())
    assert [value.device for value, given in logged if given.get("sync_dist")] == [sim] * 3


class Offloaded(torch.Tensor):
    """Stands in for a DTensor whose shard is on the CPU."""

    device_mesh = SimpleNamespace(device_type="sim", get_group=lambda axis: "the ranks")
    placements = (Shard(0),)

    def full_tensor(self):
        dist.all_reduce(gathered := self.as_subclass(torch.Tensor))
        return gathered


def test_reading_a_whole_weight(sim, sent):
    assert whole(torch.ones(3).as_subclass(Offloaded)).device == sim


def test_keeping_ranks_in_step(sent):
    unit = nn.Linear(2, 2)
    unit.__class__ = type("Sharded", (FSDPModule, nn.Linear), {})
    unit._parameters["weight"] = unit.weight.as_subclass(Offloaded)
    with lockstep(unit):
        assert on_any_rank(True)
    assert len(sent) == 2
