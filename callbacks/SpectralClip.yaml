trainer:
  callbacks+: # the plus adds to the callbacks of other config files
    - class_path: lightning_robust.callbacks.SpectralClip
      init_args:
        max_norm: auto # a share of each layer's first norm; or one number for all
        layers: null # under auto, mostly the convolutions; or a list such as [Conv2d, Linear]
        every_n_steps: 100
