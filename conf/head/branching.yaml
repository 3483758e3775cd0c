kind: branching
att: [50]
agg: [50, 10]
last_token: false
att_dropout: 0
agg_dropout: 0.2
dropout: 0.1
