"""The contracts in 16 bits, and under DDP and FSDP2 with one rank: through NCCL on CUDA, and through gloo on a CPU."""

import functools
from collections.abc import Callable
from typing import NamedTuple
from unittest.mock import patch

import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

from lightning_robust.callbacks import RobustnessMonitor
from lightning_robust.core.sharding import whole
from tests.contracts.matrix import matrix
from tests.contracts.rows import CALLBACKS, METRICS, module_class
from tests.contracts.two_ranks import Sharded
from tests.devices.tolerances import approx_figures, assert_trained_alike, repeatable_float32
from tests.support import Plain, assert_same, fitted, largest_gap, loader, make_trainer, weights

pytestmark = pytest.mark.filterwarnings(
    "ignore:Predictions have collapsed", "ignore:Masking check", "ignore:eps is close to the rounding step"
)


class Offloaded:
    def configure_model(self):
        mesh = self.device_mesh["data_parallel"]
        for net in self.nets:
            fully_shard(net, mesh=mesh, offload_policy=CPUOffloadPolicy(pin_memory=mesh.device_type == "cuda"))


class LeavesShardsOnTheCPU(ModelParallelStrategy):
    """Lightning's own moves them to the device, which `CPUOffloadPolicy` refuses. `fully_shard` moves the buffers."""

    def model_to_device(self):
        pass


class KeepsFinalWeights:
    """Before Lightning moves the module to the CPU, where NCCL could not gather them."""

    def on_train_end(self):
        super().on_train_end()
        state = self.state_dict()
        self.final = {name: whole(value.to(self.trainer.strategy.root_device)).cpu() for name, value in state.items()}


class Setting(NamedTuple):
    trainer: Callable[[str], dict]
    """From the type of the device."""
    mixins: tuple[type, ...] = ()


ONE_RANK = {"data_parallel_size": 1, "tensor_parallel_size": 1}
SETTINGS = {
    # The first steps overflow at this scale, and are skipped.
    "fp16": Setting(lambda kind: {"plugins": MixedPrecision("16-mixed", kind, torch.amp.GradScaler(kind, 2.0**19))}),
    "bf16": Setting(lambda _: {"precision": "bf16-mixed", "accumulate_grad_batches": 2}),
    "DDP, SyncBatchNorm": Setting(lambda _: {"strategy": "ddp", "sync_batchnorm": True}),
    "FSDP2": Setting(lambda _: {"strategy": ModelParallelStrategy(**ONE_RANK)}, (Sharded,)),
    "FSDP2, offloaded": Setting(lambda _: {"strategy": LeavesShardsOnTheCPU(**ONE_RANK)}, (Offloaded,)),
}


@pytest.fixture(scope="module")
def _process_group():
    """The tests share one, since NCCL takes long to start."""
    yield
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


@pytest.fixture(autouse=True)
def _setting_can_run(device, setting, monkeypatch, _process_group):
    if device.type == "sim":
        pytest.skip("the simulated device has no autocast and no collectives")
    if device.type == "cpu":
        if setting.startswith("FSDP2") and not hasattr(torch.cpu.Stream, "record_event"):
            pytest.skip("this torch cannot run FSDP2 on a CPU")
        # torch refuses SyncBatchNorm on a CPU. With one rank it is plain batch norm, on CUDA too.
        monkeypatch.setattr(torch.nn.SyncBatchNorm, "forward", torch.nn.BatchNorm2d.forward)
        monkeypatch.setattr(DistributedDataParallel, "_passing_sync_batchnorm_handle", lambda *_: None)
    if not torch.distributed.is_initialized():
        backend = "nccl" if device.type == "cuda" else "gloo"
        torch.distributed.init_process_group(backend, store=torch.distributed.HashStore(), rank=0, world_size=1)
    with repeatable_float32():
        yield


def trainer_for(device, setting, *callbacks):
    return make_trainer(*callbacks, accelerator=device.type, devices=1, **SETTINGS[setting].trainer(device.type))


def train(device, setting, callbacks=(), by_hand=()):
    module = module_class(KeepsFinalWeights, *SETTINGS[setting].mixins, *by_hand, Plain)()
    trainer_for(device, setting, *callbacks).fit(module, loader(), loader(10, seed=1))
    return module.final


@functools.cache
def by_hand(device, setting, name):
    return train(device, setting, by_hand=CALLBACKS[name].by_hand)


@matrix(
    name=([name for name, row in CALLBACKS.items() if not row.atol], []),
    setting=(SETTINGS, []),
    also=[("AdversarialTraining", setting) for setting in SETTINGS],
)
def test_same_weights_as_by_hand(device, name, setting):
    if setting.startswith("FSDP2") and not CALLBACKS[name].runs_sharded:
        with pytest.raises(ValueError, match="cannot run under FSDP2"):
            train(device, setting, CALLBACKS[name].build())
        return
    found = train(device, setting, CALLBACKS[name].build())
    if setting == "FSDP2, offloaded":  # the methods by hand expect weights on the device
        assert_trained_alike(found, by_hand(device, "FSDP2", name), weights(Plain()), device)
    else:
        assert_same(found, by_hand(device, setting, name), atol=1e-6)
        assert largest_gap(found, weights(Plain())) > 1e-3


def measure(trainer, mixins=()):
    return trainer.test(fitted(module_class(*mixins, Plain)(), steps=15), loader(101, 64, seed=2), verbose=False)[0]


def monitor_of(name):
    return RobustnessMonitor({name: METRICS[name]()})


@functools.cache
def on_a_plain_cpu(name):
    with patch("torch.distributed.is_initialized", return_value=False):  # or it would send CPU tensors to NCCL
        return measure(make_trainer(monitor_of(name)))


@matrix(name=(METRICS, []), setting=(SETTINGS, []), also=[("pgd", "fp16"), ("pgd", "FSDP2, offloaded")])
def test_metrics_give_the_figures_of_a_plain_cpu(device, name, setting):
    found = measure(trainer_for(device, setting, monitor_of(name)), SETTINGS[setting].mixins)
    assert found == approx_figures(on_a_plain_cpu(name), device)
