description: The fourth idea that did not help in the article, a second model that reads backwards.
# language_models.sh makes these models.
overrides: [data=imdb, data.test_sample=3000]
labels: 1000
seeds: 5
configurations:
  forward: pretrained=runs/models/domain-forward
  backward: pretrained=runs/models/domain-backward
  both, as a pair: ["pretrained=[runs/models/domain-forward,runs/models/domain-backward]"]
