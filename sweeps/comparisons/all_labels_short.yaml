description: unfreezing.yaml with all labels at a size for a CPU, where gradual unfreezing reads each review once.
overrides: [data=imdb, data.test_sample=3000]
seeds: 5
configurations:
  head only: schedule=head_only
  concat, head only: [schedule=head_only, head=concat]
  gradual: [schedule=gradual, head=branching_article, trainer.max_steps=940]
  concat, gradual: [schedule=gradual, head=concat, trainer.max_steps=940]
