trainer:
  callbacks+: # the plus adds to the callbacks of other config files
    - class_path: lightning_robust.callbacks.SpectralClip
      init_args:
        max_norm: 1.0
        layers: null # all; or a list such as [Conv2d]
        every_n_steps: 100
