"""What test_distributed.py runs under torchrun. One launch does every case, since each start takes seconds."""

import sys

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


def counted(data):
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


# A spawn takes many seconds, so the rows share two. These clash with LOTOS and with the other dial.
APART = ("SpectralClip", "SoftEquivariance, max_error")
SPAWNED = {"most": [name for name in CALLBACKS if name not in (*APART, "stacked")], "the rest": APART}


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


def resumed(setting, name, path):
    settings, mixins = SETTINGS[setting]
    for epochs, checkpoint in ((1, None), (2, path)):
        module = module_class(*mixins, Plain)()
        trainer = make_trainer(*CALLBACKS[name].build(), devices=2, max_epochs=epochs, **settings())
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


def twins():
    """For each case, the result of the module that works in its step and that of its twin."""
    results = {}
    for setting in ("ddp", "fsdp2"):
        settings, mixins = SETTINGS[setting]
        kinds = [module_class(*mixins, kind) for kind in (WorksInStep, WorksInForward)]
        for name in (name for name in CALLBACKS if is_supported(name, setting)):
            modules = [kind() for kind in kinds]
            logged = [trained(module, name, devices=2, max_epochs=1, **settings()) for module in modules]
            results["twins", setting, name] = logged, list(map(whole_weights, modules))
        results["twins", setting] = measured(kinds[0](), devices=2, **settings())
    return results


def main(folder):
    results = {}
    for setting in SETTINGS:
        for name, row in CALLBACKS.items():
            if is_supported(name, setting):
                results[setting, name] = train(setting, row.build()), train(setting, by_hand=row.by_hand)
            else:
                results[setting, name] = refusal(lambda: train(setting, row.build()))  # noqa: B023
    results |= {("together", group): train("ddp", spawned_callbacks(group)) for group in SPAWNED}
    results["dropout only"] = train("fsdp2", [PDD(0)]), train("ddp, own buffers", by_hand=(DropoutOnlyByHand,))
    results["own second derivative"] = refusal(lambda: train("fsdp2", [EnsemblePenalty(gal_penalty)]))
    synced = torch.nn.SyncBatchNorm.convert_sync_batchnorm(Plain())
    results["synced"] = refusal(lambda: gal_penalty(synced.nets, *samples(4)))
    for name in CALLBACKS:
        results["resumed", name] = resumed("ddp", name, f"{folder}/{name}.ckpt")
    for setting in ("ddp, own buffers", "fsdp2"):
        results[setting, "paired clip"] = train(setting, [SpectralClip(0.5, every_n_steps=3, batch_norm="paired")])
        both = [SpectralClip(0.5, every_n_steps=3), SoftEquivariance("C4", softness=0)]
        results[setting, "clipped and strict"] = train(setting, both)
    results |= twins()
    transfer = METRICS["transfer"]()
    transfer.update(fitted(Plain()), *(part[torch.distributed.get_rank() :: 2] for part in samples(101, seed=2)))
    results["matrix"] = transfer.matrix()
    results["wrapped in ddp"] = measure_wrapped_in_ddp()
    for case in EVALUATIONS:
        for setting in ("ddp", "fsdp2"):
            settings, mixins = SETTINGS[setting]
            results[setting, case] = evaluate(case, module_class(*mixins, Plain)(), devices=2, **settings())
    results |= {name: counted(data) for name, data in own_loaders().items()}
    trainer = make_trainer(adveoap(), devices=2, strategy=fsdp2())
    results["sharded as one"] = refusal(lambda: trainer.fit(ShardedAsOne(), loader()))
    trainer = make_trainer(devices=2, strategy="ddp", limit_train_batches=1, limit_val_batches=0)
    trainer.fit(StandardCNN(in_channels=1, depth=4, width=2), DigitsDataModule())
    results["digits"] = list(trainer.train_dataloader.sampler)
    torch.save(results, f"{folder}/rank{trainer.global_rank}.pt")


if __name__ == "__main__":
    main(sys.argv[1])
