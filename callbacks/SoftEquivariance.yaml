trainer:
  callbacks+: # the plus adds to the callbacks of other config files
    - class_path: lightning_robust.callbacks.SoftEquivariance
      init_args: # for a convolutional net under small rotations. The card has settings for other cases.
        group: C18
        cutoff: 1.0
        smooth: false
