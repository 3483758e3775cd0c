description: SemEval-2019 task 8A. Give data.train, data.validation and data.test.
overrides: [experiment=semeval2019_8a]
seeds: 5
configurations:
  concat: head=concat
  branching: head=branching
tune:
  - schedule.lr=0.006
  - schedule.lr=0.02
