# LOTOS's recipe for CIFAR-10, for ResNets without batch norm. It needs a GPU and the extra `vision`, and downloads the data.
# Here a tenth of the training set is held out for validation.
seed_everything: 0
model:
  class_path: lightning_robust.modules.LOTOSEnsemble
  init_args:
    architecture: resnet18
    batch_norm: false # with it, the paper trains for 201 epochs
    num_members: 3
    weight: 0.05
    mal: 0.8
    k: 1
    max_norm: 1
optimizer:
  class_path: torch.optim.SGD
  init_args: {lr: 0.1, momentum: 0.9, weight_decay: 5e-4}
lr_scheduler:
  class_path: torch.optim.lr_scheduler.StepLR
  init_args: {step_size: 40, gamma: 0.1}
data:
  class_path: lightning_robust.data.CIFAR10DataModule
  init_args: {batch_size: 128, augment: true, download: true}
trainer:
  max_epochs: 121
  callbacks+:
    - class_path: lightning_robust.callbacks.RobustnessMonitor
      init_args:
        every_n_epochs: 20
        metrics:
          transfer:
            class_path: lightning_robust.metrics.TransferRate
            init_args:
              attack:
                class_path: lightning_robust.attacks.PGD
                init_args: {eps: 0.04, steps: 50, step_size: 0.004}
