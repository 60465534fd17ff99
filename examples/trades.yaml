# The whole recipe for one model: TRADES, AWP, weight averaging, and the checkpoint with the best robust accuracy.
# It trains a small CNN on scikit-learn's digits in about a minute. The comments give the usual values for CIFAR-10.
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
  max_epochs: 10
  log_every_n_steps: 10
  callbacks+:
    - class_path: lightning_robust.callbacks.TRADES
      init_args:
        eps: 0.1 # 8/255
        beta: 6
        steps: 10
    - class_path: lightning_robust.callbacks.AWP
      init_args:
        gamma: 0.005
        start_epoch: 1 # 10
    # Validation and checkpoints get the average, batch norm's statistics included. Leave out the two settings
    # update_starting_at_*: before that start, Lightning validates the untrained weights.
    - class_path: lightning.pytorch.callbacks.EMAWeightAveraging
      init_args:
        decay: 0.95 # 0.995. The average spans about 1 / (1 - decay) steps, which must be a small part of the run.
    - class_path: lightning_robust.callbacks.RobustnessMonitor
      init_args:
        metrics:
          robust:
            class_path: lightning_robust.metrics.AdversarialAccuracy
            init_args:
              eps: 0.1 # 8/255
    # The best of several epochs flatters the validation set, so report the result on the test set.
    - class_path: lightning.pytorch.callbacks.ModelCheckpoint
      init_args:
        monitor: val/robust
        mode: max
        dirpath: checkpoints
        filename: trades
        enable_version_counter: false
