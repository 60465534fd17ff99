"""What test_replicas.py runs on two ranks, of which the second rounds differently, as another GPU would."""

import copy
import traceback
from collections import Counter
from pathlib import Path

import lightning.pytorch as pl
import torch
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.post_localSGD_hook import PostLocalSGDState
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.data import DataLoader

import lightning_robust
from lightning_robust.callbacks import LOTOS, SoftEquivariance, SpectralClip, TrainingCallback
from lightning_robust.modules import Classifier
from lightning_robust.symmetry import Schedule, soften
from tests.contracts.rows import module_class
from tests.contracts.test_drop_in import Manual
from tests.contracts.two_ranks import Sharded, fsdp2, whole_weights
from tests.support import Function, Plain, loader, make_trainer, samples

LIBRARY = f"{Path(lightning_robust.__file__).parent}/"
BATCHES, EPOCHS, EVERY = 5, 2, 3
FULL_CLIPS = (1, 3, 5, 6, 9, 10)


class OtherDevice(TorchDispatchMode):
    """Disturbs the second rank's convolutions and matrix products, and counts the library's collectives."""

    def __init__(self, noise):
        super().__init__()
        self.noise, self.collectives = noise * torch.distributed.get_rank(), Counter()
        self.generator = torch.Generator().manual_seed(0)

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if DTensor in types:  # it comes back here with its shard
            return NotImplemented
        if operator.namespace == "c10d":
            frames = traceback.walk_stack(None)
            if any(frame.f_code.co_filename.startswith(LIBRARY) for frame, _ in frames):
                self.collectives[operator._opname.strip("_")] += 1
        result = operator(*args, **kwargs or {})
        if self.noise and operator._opname in ("convolution", "convolution_backward", "mm", "addmm", "bmm"):
            return tree_map_only(torch.Tensor, self._disturbed, result)
        return result

    def _disturbed(self, tensor):
        size = max(self.noise, torch.finfo(tensor.dtype).eps)
        return tensor.mul_(1 + size * torch.randn(tensor.shape, generator=self.generator))


class Orthogonalise(TrainingCallback):
    """A user's callback. It writes through `data`, which leaves no sign of the change."""

    def after_optimizer_step(self, pl_module, optimizer):
        for net in pl_module.nets:
            weight = net[4].weight.data
            rows = weight.to_local() if isinstance(weight, DTensor) else weight
            rows.copy_(1.01 * rows - 0.01 * rows @ rows.T @ rows)


def clip(**settings):
    return SpectralClip(0.5, every_n_steps=EVERY, **settings)


METHODS = {
    "SpectralClip": lambda: [clip()],
    "SpectralClip, paired": lambda: [clip(batch_norm="paired")],
    "LOTOS": lambda: [LOTOS(mal=0.1, k=2, max_norm=0.5, every_n_steps=EVERY)],
    "LOTOS, no clipping": lambda: [LOTOS(mal=0.1, max_norm=None, every_n_steps=EVERY)],
    "softness": lambda: [SoftEquivariance("C4", softness=Schedule(0.8, 0.3, 1))],
    "cutoff": lambda: [SoftEquivariance("C4", cutoff=0.5)],
    "max_error": lambda: [SoftEquivariance("C4", max_error=Schedule(0.3, 0.1, 1))],
    "a user's": lambda: [Orthogonalise()],
    "stacked": lambda: [
        clip(layers="Linear"),
        LOTOS(mal=0.1, max_norm=0.5, every_n_steps=EVERY, clip_layers="Conv2d"),
        SoftEquivariance("C4", softness=0.3),
        Orthogonalise(name="last"),
    ],
}


class MixedDtypes:
    def __init__(self):
        super().__init__()
        for net, dtype in zip(self.nets, (torch.bfloat16, torch.float64), strict=True):
            net[3] = Function(net[3], lambda flatten, x, dtype=dtype: flatten(x).to(dtype))
            net[4].to(dtype)
            net.append(Function(nn.Identity(), lambda _, x: x.float()))


class Replicated:
    """FSDP2 on a mesh whose two ranks lie along the axis that holds copies."""

    def configure_model(self):
        mesh = init_device_mesh("cpu", (2, 1), mesh_dim_names=("replicate", "shard"))
        for net in self.nets:
            fully_shard(net, mesh=mesh)


SETTINGS = {
    "ddp": (lambda: {"strategy": DDPStrategy(broadcast_buffers=False), "gradient_clip_val": 0.05}, ()),
    "mixed dtypes": (lambda: {"strategy": "ddp"}, (MixedDtypes,)),
    "accumulation": (lambda: {"strategy": "ddp", "accumulate_grad_batches": 2}, ()),
    "manual optimisation": (lambda: {"strategy": "ddp"}, (Manual,)),
    "fsdp2": (lambda: {"strategy": fsdp2()}, (Sharded,)),
    "fsdp2, replicated": (lambda: {"strategy": fsdp2()}, (Replicated,)),
}


def trained(method, setting, noise=1e-6):
    """After each batch the parameters, the callbacks' tensors and the collectives; and the final state."""
    callbacks, device, states, collectives = METHODS[method](), OtherDevice(noise), [], []

    class Recorded:
        def on_train_batch_end(self, *_):
            collectives.append(dict(device.collectives))
            parameters = {name: value for name, value in whole_weights(self).items() if name.endswith(("ht", "bias"))}
            kept = tree_leaves([callback.state_dict() for callback in callbacks])
            states.append(copy.deepcopy([parameters, [leaf for leaf in kept if isinstance(leaf, torch.Tensor)]]))

        def on_before_batch_transfer(self, batch, dataloader_idx):
            device.collectives.clear()
            return batch

    settings, mixins = SETTINGS[setting]
    soften(Plain(), "C4", max_error=0.1)  # the group's constants are made on the host, without noise
    module = module_class(Recorded, *mixins, Plain)()
    averages = [pl.callbacks.EMAWeightAveraging(decay=0.5)] if setting == "ddp" else []
    trainer = make_trainer(*callbacks, *averages, devices=2, max_epochs=EPOCHS, num_sanity_val_steps=0, **settings())
    with device:
        trainer.fit(module, loader(2 * 8 * BATCHES), loader(8, seed=1))
    return {"states": states, "collectives": collectives, "final": whole_weights(module)}


def with_one_larger_image(settings):
    """Only the second rank gets it, between two full clips. Returns the layer at validation and at the end."""
    (x, y), convolution, states = samples(4), nn.Conv2d(1, 4, 3), []
    nn.init.ones_(convolution.weight)
    scale = 1 + torch.distributed.get_rank()
    batches = [(x, y), (x.repeat(1, 1, scale, scale), y), *[(x, y)] * 3]

    class Validated(Classifier):
        def on_validation_start(self):
            states.append(copy.deepcopy(convolution.state_dict()))

    module = Validated(nn.Sequential(convolution, nn.AdaptiveAvgPool2d(1), nn.Flatten()))
    settings |= {"devices": 2, "strategy": "ddp", "use_distributed_sampler": False, "num_sanity_val_steps": 0}
    trainer = make_trainer(SpectralClip(1, push_up=True), **settings)
    trainer.fit(module, DataLoader(batches, None), DataLoader([(x, y)], None))
    return [*states, convolution.state_dict()]


def resized_in_the_step(larger_rank):
    convolution, scale = nn.Conv2d(1, 4, 3), 1 + (torch.distributed.get_rank() == larger_rank)
    nn.init.ones_(convolution.weight)

    class Resizes(Classifier):
        def training_step(self, batch, batch_idx):
            return nn.functional.cross_entropy(self(batch[0].repeat(1, 1, scale, scale)), batch[1])

    module = Resizes(nn.Sequential(convolution, nn.AdaptiveAvgPool2d(1), nn.Flatten()))
    make_trainer(SpectralClip(1, push_up=True), devices=2, strategy="ddp").fit(module, loader(48))
    return convolution.state_dict()


class Idle(TrainingCallback):
    def after_optimizer_step(self, pl_module, optimizer):
        pass


def meant_to_differ(case, has_callback):
    """The final weights, where DDP was told to let some differ between the ranks."""
    module, strategy = Plain(), DDPStrategy()
    if case == "ignored":
        module._ddp_params_and_buffers_to_ignore = ["nets.0.4.weight"]
    else:
        state = PostLocalSGDState(None, None, start_localSGD_iter=0)
        strategy = DDPStrategy(ddp_comm_state=state, model_averaging_period=100)
        # Lightning registers a hook only on CUDA.
        module.on_train_start = lambda: strategy.model.register_comm_hook(None, _own_gradients)
    make_trainer(*[Idle()] * has_callback, devices=2, strategy=strategy).fit(module, loader(32))
    return dict(module.named_parameters())


def _own_gradients(state, bucket):
    future = torch.futures.Future()
    future.set_result(bucket.buffer())
    return future
