trainer:
  callbacks+: # the plus adds to the callbacks of other config files
    - class_path: lightning_robust.callbacks.FastAdversarialTraining
      init_args:
        eps: 0.031372549 # 8/255
        noise: 2 # times eps
        warmup_epochs: 1
        on_collapse: stop
