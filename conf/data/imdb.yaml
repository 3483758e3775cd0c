source:
  path: stanfordnlp/imdb
  test: test
  unlabelled: unsupervised
