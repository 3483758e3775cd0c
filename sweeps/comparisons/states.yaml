description: Three of the ideas that did not help in the article.
overrides: [data=imdb, data.test_sample=3000]
labels: 1000
seeds: 5
configurations:
  last layer: layers=last
  all layers: layers=concat
  mixed layers: layers=mix
  with the last token: head.last_token=true
  cell states: layers=cells
