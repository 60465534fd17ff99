# Fine-tunes the ResNet-18 of the benchmark to be invariant to quarter turns. It downloads the weights,
# and needs timm, the extra `vision`, and your class folders in data/images. We measured it on Fashion-MNIST only.
seed_everything: 0
model:
  class_path: lightning_robust.modules.Classifier
  init_args:
    model:
      class_path: timm.create_model
      init_args: {model_name: resnet18.a1_in1k, pretrained: true}
      dict_kwargs: {num_classes: 10} # the number of your class folders
    mean: [0.485, 0.456, 0.406]
    std: [0.229, 0.224, 0.225]
    optimizer: adamw
    lr: 2e-3
    scheduler: cosine
data:
  class_path: lightning_robust.data.ImageFolderDataModule
  init_args: {root: data/images, image_size: 65, batch_size: 32} # a ResNet needs 32 n + 1 pixels
trainer:
  max_epochs: 1
  callbacks+:
    - class_path: lightning_robust.callbacks.SoftEquivariance
      init_args: {group: C4, softness: 0}
    - class_path: lightning_robust.callbacks.RobustnessMonitor
      init_args:
        metrics:
          rotated:
            class_path: lightning_robust.metrics.TransformedAccuracy
            init_args: {group: C4}
          equivariance:
            class_path: lightning_robust.metrics.EquivarianceError
            init_args: {group: C4, kind: kl}
