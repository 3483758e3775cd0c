source:
  path: CogComp/trec
  # The main branch holds only a loading script, which `datasets` refuses.
  revision: refs/convert/parquet
  test: test
  label: coarse_label
