# @package _global_
# SemEval-2019 task 8A: is a forum question factual, a request for opinions, or socialising?
# Give data.train, data.validation and data.test. The task's score is accuracy.
pretrained: hf:intfloat/e5-small-v2
data:
  text: [category, subject, body]
