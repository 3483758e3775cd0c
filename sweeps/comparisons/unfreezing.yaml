description: Training the head alone against gradual unfreezing, with few labels and with all.
overrides: [data=imdb, data.test_sample=3000]
labels: [1000, all]
seeds: 5
configurations:
  head only: schedule=head_only
  gradual: [schedule=gradual, head=branching_article]
  concat, head only: head=concat
  concat, gradual: [schedule=gradual, head=concat]
