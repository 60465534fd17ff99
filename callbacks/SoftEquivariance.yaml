trainer:
  callbacks+: # the plus adds to the callbacks of other config files
    - class_path: lightning_robust.callbacks.SoftEquivariance
      init_args:
        group: C4
        # Invariant to quarter turns, at a cost in upright accuracy. That needs a head that pools over all positions,
        # and an input size that suits the strides: 32 n + 1 pixels for a ResNet. See the card's "Limits".
        softness: 0
