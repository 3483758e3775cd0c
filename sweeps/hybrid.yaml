name: hybrid
description: The attention part of the hybrid head, on a frozen encoder. Its linear parts are solved for.
project: branchfit
command: [branchfit, train, stage=classifier, experiment=auto, schedule=head_only, "${args_no_hyphens}"]

# No trial stops early, since the validations along the way leave out the linear parts.
method: bayes
metric: {name: validation/macro_f1, goal: maximize}
run_cap: 24

parameters:
  head.att: {values: [[], [25], [50]]}
  head.agg_dropout: {min: 0.0, max: 0.5}
  head.last_token: {values: [false, true]}
  schedule.lr: {distribution: log_uniform_values, min: 0.003, max: 0.05}
