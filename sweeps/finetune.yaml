name: finetune
description: Rates and regularisation for fine-tuning a language model on a domain's text.
project: branchfit
command: [branchfit, train, stage=finetune, "${args_no_hyphens}"]

method: bayes
metric: {name: validation/perplexity, goal: minimize}
# A run is validated 10 times. After the third and the sixth, the worse half stops.
early_terminate: {type: hyperband, min_iter: 3, eta: 2}
run_cap: 24

parameters:
  schedule.lr: {distribution: log_uniform_values, min: 0.0003, max: 0.01}
  schedule.lr_decay: {min: 1.0, max: 3.0}
  schedule.drop_mult: {min: 0.3, max: 2.0}
  schedule.shape: {values: [one_cycle, slanted_triangular]}
