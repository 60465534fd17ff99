trainer:
  callbacks+: # the plus adds to the callbacks of other config files
    - class_path: lightning_robust.callbacks.EnsemblePenalty
      init_args:
        function: lightning_robust.ensembles.gal_penalty # the import path of your own function
        weight: 0.5
