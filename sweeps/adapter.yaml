name: adapter
description: Rank, rate, steps and strength of an adapter, on the transformer that suits the text.
project: branchfit
command: [branchfit, train, stage=classifier, experiment=auto, schedule=adapter, "${args_no_hyphens}"]

# No trial stops early, since an adapter is trained before the first validation.
method: bayes
metric: {name: validation/macro_f1, goal: maximize}
run_cap: 24

parameters:
  schedule.adapter.rank: {values: [2, 4, 8]}
  schedule.adapter.lr: {distribution: log_uniform_values, min: 0.001, max: 0.01}
  schedule.adapter.steps: {values: [50, 100, 200, 400]}
  schedule.adapter.strength: {min: 0.5, max: 1.0}
