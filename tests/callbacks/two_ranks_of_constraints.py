"""What test_batch_norm_statistics.py runs under torchrun."""

import sys

import torch
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.utils.data import DataLoader

from lightning_robust.callbacks import LOTOS, SoftEquivariance, SpectralClip
from lightning_robust.modules import Classifier
from tests.contracts.rows import module_class
from tests.contracts.two_ranks import Sharded, fsdp2, whole_weights
from tests.support import Plain, loader, make_trainer, samples


def main(folder):
    results = {}
    for name, strategy in {"ddp": "ddp", "own buffers": DDPStrategy(broadcast_buffers=False), "fsdp2": fsdp2()}.items():
        module = module_class(*[Sharded] * (name == "fsdp2"), Plain)()
        callbacks = LOTOS(mal=0.1, max_norm=0.5), SoftEquivariance("C4", softness=0.2)
        trainer = make_trainer(*callbacks, devices=2, strategy=strategy, use_distributed_sampler=False)
        data = loader(48, sampler=range(trainer.global_rank, 48, 2))
        trainer.fit(module, data, loader(8, seed=1))
        results[name] = whole_weights(module)
    rank, (x, y), convolution = trainer.global_rank, samples(4), nn.Conv2d(1, 4, 3)
    nn.init.ones_(convolution.weight)
    batches = [(x, y), (x.repeat(1, 1, 1 + rank, 1 + rank), y), (x, y)]  # only the second rank gets a larger image
    trainer = make_trainer(SpectralClip(1, push_up=True), devices=2, strategy="ddp", use_distributed_sampler=False)
    trainer.fit(
        Classifier(nn.Sequential(convolution, nn.AdaptiveAvgPool2d(1), nn.Flatten())), DataLoader(batches, None)
    )
    torch.save(results | {"sizes": convolution.state_dict()}, f"{folder}/rank{rank}.pt")


if __name__ == "__main__":
    main(sys.argv[1])
