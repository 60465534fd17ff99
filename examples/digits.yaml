# A small CNN on scikit-learn's digits, with no defence. It trains in seconds. Add files from callbacks/ to it.
seed_everything: 0
model:
  class_path: lightning_robust.modules.StandardCNN
  init_args:
    in_channels: 1
    depth: 4
    lr: 1e-2
    scheduler: cosine
data:
  class_path: lightning_robust.data.DigitsDataModule
  init_args:
    batch_size: 64
trainer:
  max_epochs: 5
  log_every_n_steps: 10
  callbacks+:
    - class_path: lightning.pytorch.callbacks.ModelCheckpoint
      init_args:
        dirpath: checkpoints
        filename: digits
        enable_version_counter: false
