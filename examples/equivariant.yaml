# The recipe of the equivariant architectures for CIFAR-10. It needs a GPU and the extra `vision`, and downloads the data.
# For the others, add --model CascadedGCNN or --model WeightedParallelGCNN. Here a tenth of the training set is held out.
# The paper's radii are for inputs in [-1, 1]. Ours are in pixels, so 0.015 here is 0.03 there.
seed_everything: 0
model:
  class_path: lightning_robust.modules.ParallelGCNN
  init_args: {depth: 10, mean: 0.5, std: 0.5}
optimizer:
  class_path: torch.optim.Adam
  init_args: {lr: 1e-3}
lr_scheduler:
  class_path: torch.optim.lr_scheduler.StepLR
  init_args: {step_size: 50, gamma: 0.1}
data:
  class_path: lightning_robust.data.CIFAR10DataModule
  init_args: {batch_size: 128, download: true}
trainer:
  max_epochs: 200
  callbacks+:
    - class_path: lightning_robust.callbacks.RobustnessMonitor
      init_args:
        every_n_epochs: 20
        metrics:
          fgsm:
            class_path: lightning_robust.metrics.AdversarialAccuracy
            init_args:
              attack:
                class_path: lightning_robust.attacks.FGSM
                init_args: {eps: 0.015}
          pgd40:
            class_path: lightning_robust.metrics.AdversarialAccuracy
            init_args:
              attack:
                class_path: lightning_robust.attacks.PGD
                init_args: {eps: 0.015, steps: 40, step_size: 0.005, random_start: false}
