description: unfreezing.yaml at a size for a CPU, where gradual unfreezing trains for 5 epochs and not 13.
overrides: [data=imdb, data.test_sample=3000]
labels: 1000
seeds: 3
configurations:
  head only: schedule=head_only
  gradual: [schedule=gradual, head=branching_article, schedule.epochs=2]
