name: pretrain
description: Rate, regularisation and batch shape for a language model from random weights.
project: branchfit
command: [branchfit, train, stage=pretrain, "${args_no_hyphens}"]

method: bayes
metric: {name: validation/perplexity, goal: minimize}
# A run is validated 10 times. After the third and the sixth, the worse half stops.
early_terminate: {type: hyperband, min_iter: 3, eta: 2}
run_cap: 24

# The vocabulary is not swept, since perplexities over different vocabularies do not compare.
parameters:
  schedule.lr: {distribution: log_uniform_values, min: 0.001, max: 0.02}
  schedule.drop_mult: {min: 0.0, max: 1.5}
  schedule.weight_decay: {distribution: log_uniform_values, min: 0.01, max: 0.3}
  schedule.batch_size: {values: [32, 64, 128]}
