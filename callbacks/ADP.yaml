trainer:
  callbacks+: # the plus adds to the callbacks of other config files
    - class_path: lightning_robust.callbacks.ADP
      init_args:
        entropy_weight: 2
        logdet_weight: 0.5
