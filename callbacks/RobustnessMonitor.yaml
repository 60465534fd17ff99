trainer:
  callbacks+: # the plus adds to the callbacks of other config files
    - class_path: lightning_robust.callbacks.RobustnessMonitor
      init_args:
        log_images: 0 # 4 logs that many adversarial examples, to a logger such as TensorBoard
        metrics:
          clean:
            class_path: lightning_robust.metrics.CleanAccuracy
          robust:
            class_path: lightning_robust.metrics.AdversarialAccuracy
            init_args:
              eps: 0.031372549 # 8/255, for Triage
