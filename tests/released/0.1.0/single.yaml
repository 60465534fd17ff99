seed_everything: 0
model:
  class_path: lightning_robust.modules.StandardCNN
  init_args: {in_channels: 1, depth: 4, width: 2, mean: 0.3, std: 0.4, lr: 2e-2, scheduler: cosine}
data:
  class_path: lightning_robust.data.DigitsDataModule
  init_args: {batch_size: 32}
trainer:
  max_epochs: 3
  limit_val_batches: 1
  callbacks+:
    - class_path: lightning_robust.callbacks.AdversarialTraining
      init_args:
        attack: {class_path: lightning_robust.attacks.PGD, init_args: {eps: 8/255, steps: 1}}
    - class_path: lightning_robust.callbacks.SpectralClip
      init_args: {max_norm: 4}
    - class_path: lightning_robust.callbacks.SoftEquivariance
      init_args: {group: C4, softness: 0.9}
    - class_path: lightning_robust.callbacks.RobustnessMonitor
      init_args:
        metrics: {clean: {class_path: lightning_robust.metrics.CleanAccuracy}}
