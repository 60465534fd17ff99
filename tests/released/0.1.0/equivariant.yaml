seed_everything: 0
model:
  class_path: lightning_robust.modules.EquivariantCNN
  init_args: {in_channels: 1, depth: 4, width: 2, group: C4, lr: 2e-2}
data:
  class_path: lightning_robust.data.DigitsDataModule
  init_args: {batch_size: 32}
trainer:
  max_epochs: 1
  limit_val_batches: 1
