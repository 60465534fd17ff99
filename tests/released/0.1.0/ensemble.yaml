seed_everything: 0
model:
  class_path: lightning_robust.modules.EnsembleClassifier
  init_args:
    members:
      - {class_path: lightning_robust.nets.standard_cnn, init_args: {in_channels: 1, depth: 4, width: 2}}
      - {class_path: lightning_robust.nets.standard_cnn, init_args: {in_channels: 1, depth: 4, width: 2}}
    lr: 2e-2
data:
  class_path: lightning_robust.data.DigitsDataModule
  init_args: {batch_size: 32}
trainer:
  max_epochs: 2
  limit_val_batches: 1
  callbacks+:
    - {class_path: lightning_robust.callbacks.LOTOS, init_args: {max_norm: 4}}
    - class_path: lightning_robust.callbacks.AdvEOAP
      init_args:
        attack: &attack {class_path: lightning_robust.attacks.FGSM, init_args: {eps: 8/255}}
        entropy_weight: 1
    - {class_path: lightning_robust.callbacks.IGAT, init_args: {attack: *attack}}
    - {class_path: lightning_robust.callbacks.DVERGE, init_args: {steps: 1}}
    - {class_path: lightning_robust.callbacks.TRS, init_args: {similarity_weight: 0.1}}
    - class_path: lightning_robust.callbacks.ADP
    - class_path: lightning_robust.callbacks.GAL
    - class_path: lightning_robust.callbacks.PDD
    - {class_path: lightning_robust.callbacks.EnsemblePenalty, init_args: {function: lightning_robust.ensembles.gal_penalty}}
