description: "The article's main claim: with 1,000 labels, branching makes over 10% fewer errors than concat."
overrides: [data=imdb, data.test_sample=3000]
labels: 1000
seeds: 20
configurations:
  concat: head=concat
  branching: head=branching
tune:
  - schedule.lr=0.006
  - schedule.lr=0.02
