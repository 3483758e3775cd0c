name: head
description: Depths, widths and dropout of the branching head's two branches, on a frozen encoder.
project: branchfit
command: [branchfit, train, stage=classifier, head=branching, "${args_no_hyphens}"]

method: bayes
metric: {name: validation/macro_f1, goal: maximize}
# A run is validated 10 times. After the third and the sixth, the worse half stops.
early_terminate: {type: hyperband, min_iter: 3, eta: 2}
run_cap: 40

parameters:
  head.att: {values: [[], [25], [50], [100], [50, 50]]}
  head.agg: {values: [[10], [50, 1], [50, 10], [100, 30], [100, 50, 10]]}
  head.agg_dropout: {min: 0.0, max: 0.5}
  head.last_token: {values: [false, true]}
  schedule.lr: {distribution: log_uniform_values, min: 0.003, max: 0.05}
