trainer:
  callbacks+: # the plus adds to the callbacks of other config files
    - class_path: lightning_robust.callbacks.IGAT
      init_args:
        attack:
          class_path: lightning_robust.attacks.PGD
          init_args:
            eps: 0.031372549 # 8/255
            steps: 20
        assignment_weight: 5
        misclassification_weight: 10
