name: classifier
description: Rate and regularisation for a classifier, with any head and any schedule.
project: branchfit
command: [branchfit, train, stage=classifier, "${args_no_hyphens}"]

method: bayes
metric: {name: validation/macro_f1, goal: maximize}
# A run is validated 10 times. After the third and the sixth, the worse half stops.
early_terminate: {type: hyperband, min_iter: 3, eta: 2}
run_cap: 40

parameters:
  schedule.lr: {distribution: log_uniform_values, min: 0.002, max: 0.05}
  schedule.drop_mult: {min: 0.25, max: 1.75}
  schedule.weight_decay: {distribution: log_uniform_values, min: 0.01, max: 0.5}
  schedule.label_smoothing: {values: [0.0, 0.1, 0.2]}
  schedule.batch_size: {values: [16, 24, 48]}
