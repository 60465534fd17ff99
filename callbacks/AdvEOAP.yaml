trainer:
  callbacks+: # the plus adds to the callbacks of other config files
    - class_path: lightning_robust.callbacks.AdvEOAP
      init_args:
        attack:
          class_path: lightning_robust.attacks.PGD
          init_args:
            eps: 0.031372549 # 8/255
            steps: 10
        logdet_weight: null # 0.5 for classifiers; other tasks have no diversity terms
        entropy_weight: null # 10 for classifiers
        task_weight: 1 # 0 for the paper's objective
