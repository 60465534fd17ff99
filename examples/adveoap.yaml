# AdvEOAP's recipe for CIFAR-10. It needs a GPU and the extra `vision`, and downloads the data.
# The paper's largest ensemble has 8 members. Here a tenth of the training set is held out for validation.
seed_everything: 0
model:
  class_path: lightning_robust.modules.AdvEOAPEnsemble
  init_args:
    architecture: resnet20
    num_members: 3
    eps: 8/255
    steps: 10
    step_size: 2/255
    logdet_weight: 0.5
    entropy_weight: 10
    task_weight: 0
    optimizer: sgd
    lr: 0.1
    weight_decay: 5e-4
    scheduler: cosine
data:
  class_path: lightning_robust.data.CIFAR10DataModule
  init_args: {batch_size: 256, augment: true, download: true}
trainer:
  max_epochs: 250
  callbacks+:
    - class_path: lightning_robust.callbacks.RobustnessMonitor
      init_args:
        every_n_epochs: 10
        metrics:
          pgd20:
            class_path: lightning_robust.metrics.AdversarialAccuracy
            init_args:
              attack:
                class_path: lightning_robust.attacks.PGD
                init_args: {eps: 8/255, steps: 20, step_size: 1/255}
          diversity:
            class_path: lightning_robust.metrics.DiversityDecomposition
            init_args: {eps: 8/255}
