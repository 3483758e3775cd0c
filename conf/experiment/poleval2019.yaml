# @package _global_
# PolEval 2019 task 6-1: harmful Polish tweets, which are 8% of all. Give data.train and data.test,
# with the columns text and label (0 or 1). The article's score is average precision.
pretrained: hf:sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2
task:
  positive_label: "1"
