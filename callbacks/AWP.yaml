trainer:
  callbacks+: # the plus adds to the callbacks of other config files
    - class_path: lightning_robust.callbacks.AWP
      init_args:
        gamma: 0.005
        start_epoch: 0
