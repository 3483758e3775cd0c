# Patience counts validations, of which a run has trainer.validations.
early_stopping:
  _target_: pytorch_lightning.callbacks.EarlyStopping
  monitor: validation/loss
  mode: min
  patience: 3
  min_delta: 0.0
