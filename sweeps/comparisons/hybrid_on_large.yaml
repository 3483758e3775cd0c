description: On the large English encoder with 100 labels, does either head keep up with mean pooling?
overrides: [data=imdb, data.test_sample=1000, data.holdout=0, experiment=accurate_english_large, "baselines=[mean_pool]"]
labels: [100]
seeds: [101, 102, 103, 104, 105]
configurations:
  branching:
  hybrid: head=hybrid
