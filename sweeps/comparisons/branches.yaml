description: Each branch removed, cut to one layer, or narrowed. The article finds that both are needed.
overrides: [data=imdb, data.test_sample=3000]
labels: 1000
seeds: 5
configurations:
  branching: head=branching
  no AGG: head=no_agg
  no ATT: head=no_att
  one-layer AGG: ["head.agg=[10]"]
  one-layer ATT: ["head.att=[]"]
  AGG of width 1: ["head.agg=[50,1]"]
  # 5,923 parameters on the bundled encoder, where concat has 40,188.
  85% smaller than concat: ["head.att=[11]", "head.agg=[11,10]"]
  concat: head=concat
