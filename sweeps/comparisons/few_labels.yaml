description: The default head beside both baselines, as labels grow. Give data.train and data.test for another set.
overrides: [data=imdb, data.test_sample=3000]
labels: [100, 1000]
seeds: 5
configurations:
  branching:
