trainer:
  callbacks+: # the plus adds to the callbacks of other config files
    - class_path: lightning_robust.callbacks.PDD
      init_args:
        alignment_weight: 0.1 # 0.01 in the paper
        task_weight: 1 # 0 in the paper
