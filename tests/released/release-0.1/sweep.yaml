method: grid
metric: {name: validation/loss, goal: minimize}
parameters:
  schedule.lr: {values: [0.01, 0.03, 0.1]}
