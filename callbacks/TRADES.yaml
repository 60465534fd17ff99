trainer:
  callbacks+: # the plus adds to the callbacks of other config files
    - class_path: lightning_robust.callbacks.TRADES
      init_args:
        eps: 0.031372549 # 8/255
        beta: 6
        steps: 10
