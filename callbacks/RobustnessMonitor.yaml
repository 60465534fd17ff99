trainer:
  callbacks+: # the plus adds to the callbacks of other config files
    - class_path: lightning_robust.callbacks.RobustnessMonitor
      init_args:
        metrics:
          clean:
            class_path: lightning_robust.metrics.CleanAccuracy
          pgd:
            class_path: lightning_robust.metrics.AdversarialAccuracy
            init_args:
              attack:
                class_path: lightning_robust.attacks.PGD
                init_args:
                  eps: 0.031372549 # 8/255
                  steps: 20
