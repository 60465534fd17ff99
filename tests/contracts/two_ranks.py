"""What test_distributed.py runs on each of two ranks."""

import torch
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset, SequentialSampler

from lightning_robust.callbacks import PDD, EnsemblePenalty, RobustnessMonitor, SoftEquivariance, SpectralClip
from lightning_robust.data import DigitsDataModule
from lightning_robust.ensembles import gal_penalty
from lightning_robust.metrics import AdversarialAccuracy
from lightning_robust.modules import StandardCNN
from tests.contracts.rivals_by_hand import DropoutOnlyByHand
from tests.contracts.rows import CALLBACKS, METRICS, adveoap, module_class
from tests.contracts.test_drop_in import Manual
from tests.contracts.twins import WorksInForward, WorksInStep, measured, trained
from tests.support import Plain, fitted, loader, make_trainer, samples


class Sharded:
    def configure_model(self):
        for net in self.nets:
            if not hasattr(net, "unshard"):
                fully_shard(net, mesh=self.device_mesh["data_parallel"])


class ShardedAsOne(Plain):
    def configure_model(self):
        fully_shard(self, mesh=self.device_mesh["data_parallel"])


def fsdp2():
    return ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1)


SETTINGS = {
    "ddp": (lambda: {"strategy": "ddp"}, ()),
    "ddp, accumulation, bf16": (
        lambda: {"strategy": "ddp", "accumulate_grad_batches": 3, "precision": "bf16-mixed"},
        (),
    ),
    "ddp, static graph": (lambda: {"strategy": DDPStrategy(static_graph=True, gradient_as_bucket_view=True)}, ()),
    "ddp, manual optimisation": (lambda: {"strategy": "ddp"}, (Manual,)),
    "ddp, own buffers": (lambda: {"strategy": DDPStrategy(broadcast_buffers=False)}, ()),
    "fsdp2": (lambda: {"strategy": fsdp2()}, (Sharded,)),
    "fsdp2, accumulation": (lambda: {"strategy": fsdp2(), "accumulate_grad_batches": 3}, (Sharded,)),
}


class Counted(AdversarialAccuracy):
    def compute(self):
        return {"correct": self.correct, "total": self.total}


class Stream(IterableDataset):
    def __iter__(self):
        return zip(*samples(8), strict=True)


class Backwards(BatchSampler):
    def __iter__(self):
        return (batch[::-1] for batch in super().__iter__())


def own_loaders():
    def backwards(count):
        data = loader(count).dataset
        return DataLoader(data, batch_sampler=Backwards(SequentialSampler(data), 4, drop_last=False))

    return {
        "a stream": DataLoader(Stream(), 4),
        "3 ready batches": DataLoader(list(loader(11, 4)), batch_size=None),
        "own batches of 12 samples": backwards(12),
        "own batches of 11 samples": backwards(11),
    }


def counted(name):
    data = own_loaders()[name]
    trainer = make_trainer(RobustnessMonitor({"counted": Counted(METRICS["pgd"]().attack)}), devices=2, strategy="ddp")
    try:
        return trainer.test(Plain(), data, verbose=False)[0]["test/counted/total"]
    except ValueError as error:
        return str(error)


# Samples, batch size, whether shuffled, and the monitor's limit on batches.
EVALUATIONS = {
    "101 samples": (101, 10, False, None),
    "101 samples, shuffled": (101, 7, True, None),
    "1 sample": (1, 4, False, None),
    "3 batches": (101, 7, False, 3),
}


def evaluate(case, module, **settings):
    count, batch_size, shuffled, limit = EVALUATIONS[case]
    metrics = {"counted": Counted(METRICS["pgd"]().attack), **{name: build() for name, build in METRICS.items()}}
    data = loader(count, batch_size, seed=2)
    if shuffled and settings:
        data = DataLoader(data.dataset, batch_size, sampler=DistributedSampler(data.dataset, shuffle=True))
    trainer = make_trainer(RobustnessMonitor(metrics, limit_batches=limit), **settings)
    return trainer.test(fitted(module), data, verbose=False)[0]


def whole_weights(module):
    return {k: v.full_tensor() if isinstance(v, DTensor) else v.clone() for k, v in module.state_dict().items()}


def train(setting, callbacks=(), by_hand=()):
    settings, mixins = SETTINGS[setting]
    module = module_class(*mixins, *by_hand, Plain)()
    make_trainer(*callbacks, devices=2, max_epochs=2, **settings()).fit(module, loader(64), loader(11, seed=1))
    return whole_weights(module)


# A spawn takes many seconds, so the rows share two. Each of these clashes with one of the others.
APART = ("SpectralClip, functions", "SoftEquivariance, max_error", "FastAdversarialTraining")
REPEATS = (
    "SpectralClip",
    "LOTOS, functions",
    "LOTOS, default functions",
    *(name for name, row in CALLBACKS.items() if len(row.build()) > 1),
)
SPAWNED = {"most": [name for name in CALLBACKS if name not in (*APART, *REPEATS)], "the rest": APART}


def spawned_callbacks(group):
    return [callback for name in SPAWNED[group] for callback in CALLBACKS[name].build()]


def is_supported(name, setting):
    return CALLBACKS[name].runs_sharded or not setting.startswith("fsdp2")


def refusal(run):
    try:
        run()
    except ValueError as error:
        return str(error)
    return "It ran."


def with_callbacks(name, setting):
    with CALLBACKS[name].while_compared():
        return train(setting, CALLBACKS[name].build())


def by_hand(name, setting):
    return train(setting, by_hand=CALLBACKS[name].by_hand)


def refusal_of(name, setting):
    return refusal(lambda: with_callbacks(name, setting))


def together(group):
    return train("ddp", spawned_callbacks(group))


def resumed(name, setting, path):
    settings, mixins = SETTINGS[setting]
    for epochs, checkpoint in ((1, None), (2, path)):
        module = module_class(*mixins, Plain)()
        trainer = make_trainer(*CALLBACKS[name].build(), devices=2, max_epochs=epochs, **settings())
        with CALLBACKS[name].while_compared():
            trainer.fit(module, loader(64), loader(11, seed=1), ckpt_path=checkpoint)
        if checkpoint is None:
            trainer.save_checkpoint(path)
    return whole_weights(module)


def measure_wrapped_in_ddp():
    """In a plain torch loop, with other data and so other numbers of passes on each rank."""
    model, batch = fitted(Plain()), samples(20, seed=torch.distributed.get_rank())
    if torch.distributed.get_rank() == 1:
        batch[1].add_(1).remainder_(4)
    return [METRICS["pgd"]()(net, *batch).item() for net in (torch.nn.parallel.DistributedDataParallel(model), model)]


def trained_twins(name, setting):
    """The logs and the weights of the module that works in its step, and of its twin."""
    settings, mixins = SETTINGS[setting]
    modules = [module_class(*mixins, kind)() for kind in (WorksInStep, WorksInForward)]
    logged = [trained(module, name, devices=2, max_epochs=1, **settings()) for module in modules]
    return logged, list(map(whole_weights, modules))


def measured_in_step(setting):
    settings, mixins = SETTINGS[setting]
    return measured(module_class(*mixins, WorksInStep)(), devices=2, **settings())


def evaluated(case, setting):
    settings, mixins = SETTINGS[setting]
    return evaluate(case, module_class(*mixins, Plain)(), devices=2, **settings())


def dropout_only():
    return train("fsdp2", [PDD(0)]), train("ddp, own buffers", by_hand=(DropoutOnlyByHand,))


def refusals_of_second_derivatives():
    synced = torch.nn.SyncBatchNorm.convert_sync_batchnorm(Plain())
    return {
        "sharded": refusal(lambda: train("fsdp2", [EnsemblePenalty(gal_penalty)])),
        "synced": refusal(lambda: gal_penalty(synced.nets, *samples(4))),
    }


def paired_clip(setting):
    return train(setting, [SpectralClip(0.5, every_n_steps=3, batch_norm="paired")])


def clipped_and_strict(setting):
    return train(setting, [SpectralClip(0.5, every_n_steps=3), SoftEquivariance("C4", softness=0)])


def transfer_matrix():
    transfer = METRICS["transfer"]()
    transfer.update(fitted(Plain()), *(part[torch.distributed.get_rank() :: 2] for part in samples(101, seed=2)))
    return transfer.matrix()


def refusal_of_one_shard_unit():
    trainer = make_trainer(adveoap(), devices=2, strategy=fsdp2())
    return refusal(lambda: trainer.fit(ShardedAsOne(), loader()))


def digits_of_this_rank():
    trainer = make_trainer(devices=2, strategy="ddp", limit_train_batches=1, limit_val_batches=0)
    trainer.fit(StandardCNN(in_channels=1, depth=4, width=2), DigitsDataModule())
    return list(trainer.train_dataloader.sampler)
