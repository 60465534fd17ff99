trainer:
  callbacks+: # the plus adds to the callbacks of other config files
    - class_path: lightning_robust.callbacks.SoftEquivariance
      init_args:
        group: C4
        max_error: 0.1 # or, in its place, softness: 0.9
