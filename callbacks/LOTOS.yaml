trainer:
  callbacks+: # the plus adds to the callbacks of other config files
    - class_path: lightning_robust.callbacks.LOTOS
      init_args:
        weight: null # by the number of layers and members. examples/lotos.yaml has the paper's values.
        relative_mal: 0.05 # a share of each layer's own norm
        max_norm: auto # or one number for all layers, or null for no clipping
