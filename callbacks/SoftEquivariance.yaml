trainer:
  callbacks+: # the plus adds to the callbacks of other config files
    - class_path: lightning_robust.callbacks.SoftEquivariance
      init_args:
        group: C4
        softness: 0 # invariant to quarter turns, at a cost in upright accuracy. See the card's "Which setting".
