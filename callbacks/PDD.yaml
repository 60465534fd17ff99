trainer:
  callbacks+: # the plus adds to the callbacks of other config files
    - class_path: lightning_robust.callbacks.PDD
      init_args:
        alignment_weight: 0.01
        task_weight: 1 # 0 for the paper's objective
