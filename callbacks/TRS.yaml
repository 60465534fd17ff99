trainer:
  callbacks+: # the plus adds to the callbacks of other config files
    - class_path: lightning_robust.callbacks.TRS
      init_args:
        similarity_weight: 2 # 10 in the paper
        smoothness_weight: 0.3 # 0.0012 in the paper
        eps: 0.031372549 # 8/255, or 0 for the cheaper variant without a search
