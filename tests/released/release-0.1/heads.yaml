labels: [30]
seeds: 2
configurations:
  branching: ["head.att=[4]", "head.agg=[4,3]"]
  concat: [head=concat, head.hidden=4]
