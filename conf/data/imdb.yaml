source:
  path: stanfordnlp/imdb
  test: test
  unlabelled: unsupervised
  # Some test reviews also stand in the other splits.
  exclude: test
