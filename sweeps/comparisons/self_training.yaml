description: What unlabelled text adds to the labels, on a strong encoder. With data.train, give data.unlabelled too.
overrides: [experiment=accurate_english, data=imdb, data.test_sample=3000, self_training.rows=5000]
labels: [100, 1000]
seeds: 5
configurations:
  labels alone: self_training.rounds=0
  self-trained: self_training.rounds=3
