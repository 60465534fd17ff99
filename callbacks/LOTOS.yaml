trainer:
  callbacks+: # the plus adds to the callbacks of other config files
    - class_path: lightning_robust.callbacks.LOTOS
      init_args:
        weight: 0.05 # the paper's weight and mal for ResNet-18; the card says how to choose yours
        mal: 0.8
        k: 1
        max_norm: 1.0 # null for no clipping
