trainer:
  callbacks+: # the plus adds to the callbacks of other config files
    - class_path: lightning_robust.callbacks.GAL
      init_args:
        weight: 0.5
        task_weight: 1 # 1/m gives the paper's balance, if your loss sums over m members
