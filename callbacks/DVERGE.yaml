trainer:
  callbacks+: # the plus adds to the callbacks of other config files
    - class_path: lightning_robust.callbacks.DVERGE
      init_args:
        eps: 0.07 # for attacks of 8/255; take 2 to 3 times their radius
        steps: 10
        task_weight: 1 # 0 for the paper's objective, with trained members or a start_epoch
