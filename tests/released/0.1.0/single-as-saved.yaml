# lightning.pytorch==2.6.6
seed_everything: 0
trainer:
  accelerator: auto
  strategy: auto
  devices: auto
  num_nodes: 1
  precision: null
  logger: false
  callbacks:
  - class_path: lightning_robust.callbacks.AdversarialTraining
    init_args:
      attack:
        class_path: lightning_robust.attacks.PGD
        init_args:
          eps: 0.03137254901960784
          steps: 1
          step_size: null
          norm: linf
          restarts: 1
          early_stop: true
          random_start: true
          targeted: false
          space: null
          seed: 0
          tuned: true
          precision: float32
      warmup_epochs: 0.0
      warmup_steps: 0
      clean_share: 0.0
      model: null
      input_key: null
      target_key: null
  - class_path: lightning_robust.callbacks.SpectralClip
    init_args:
      max_norm: 4.0
      layers: null
      every_n_steps: 100
      batch_norm: null
      push_up: false
      log_layers: false
      model: null
      input_key: null
  - class_path: lightning_robust.callbacks.SoftEquivariance
    init_args:
      group: C4
      softness: 0.9
      cutoff: null
      max_error: null
      smooth: true
      targets: null
      model: null
  - class_path: lightning_robust.callbacks.RobustnessMonitor
    init_args:
      metrics:
        clean:
          class_path: lightning_robust.metrics.CleanAccuracy
          init_args:
            dist_sync_on_step: false
            process_group: null
            dist_sync_fn: null
            distributed_available_fn: null
            sync_on_compute: true
            compute_with_cache: true
      limit_batches: null
      every_n_epochs: 1
      progress_seconds: 10.0
      model: null
      input_key: null
      target_key: null
  fast_dev_run: false
  max_epochs: 3
  min_epochs: null
  max_steps: -1
  min_steps: null
  max_time: null
  limit_train_batches: null
  limit_val_batches: 1
  limit_test_batches: null
  limit_predict_batches: null
  overfit_batches: 0.0
  val_check_interval: null
  check_val_every_n_epoch: 1
  num_sanity_val_steps: null
  log_every_n_steps: null
  enable_checkpointing: null
  enable_progress_bar: false
  enable_model_summary: false
  accumulate_grad_batches: 1
  gradient_clip_val: null
  gradient_clip_algorithm: null
  deterministic: null
  benchmark: null
  inference_mode: true
  use_distributed_sampler: true
  profiler: null
  detect_anomaly: false
  barebones: false
  plugins: null
  sync_batchnorm: false
  reload_dataloaders_every_n_epochs: 0
  default_root_dir: null
  enable_autolog_hparams: true
  model_registry: null
model:
  class_path: lightning_robust.modules.StandardCNN
  init_args:
    num_classes: 10
    in_channels: 1
    depth: 4
    width: 2
    mean: 0.3
    std: 0.4
    optimizer: adam
    lr: 0.02
    weight_decay: null
    scheduler: cosine
data:
  class_path: lightning_robust.data.DigitsDataModule
  init_args:
    batch_size: 32
    val_fraction: 0.1
    augment: false
    num_workers: 0
    seed: 0
optimizer: null
lr_scheduler: null
ckpt_path: null
weights_only: true
