# The Hölder validation paper's standard range, on 500 ImageNet images. Run it with `test`: it trains nothing.
# It needs a GPU, the extra `vision`, and class folders in data/imagenet/train and data/imagenet/val.
# It downloads the weights. The images are the first 500, which in ImageNet are of ten classes; an audit draws at random.
model:
  class_path: lightning_robust.modules.Classifier
  init_args:
    model:
      class_path: torchvision.models.resnet50
      init_args: {weights: IMAGENET1K_V2}
    mean: [0.485, 0.456, 0.406]
    std: [0.229, 0.224, 0.225]
data:
  class_path: lightning_robust.data.ImageFolderDataModule
  init_args: {root: data/imagenet, batch_size: 50}
trainer:
  limit_test_batches: 10
  callbacks+:
    - class_path: lightning_robust.callbacks.RobustnessMonitor
      init_args:
        metrics:
          holder:
            class_path: lightning_robust.metrics.GeometricRobustness
            init_args:
              transform:
                class_path: lightning_robust.geometric.Affine
                init_args: {degrees: 20, scale: 0.1, translate: 0.05} # we read the paper's 10% as of half the width
              search:
                class_path: lightning_robust.geometric.HolderSearch
                init_args: {max_queries: 1000000, max_seconds: 1200}
