kind: branching
att: [50]
agg: [50, 10]
last_token: false
# More than the article's 0 and 0.2: cached states carry none of the encoder's own dropout.
att_dropout: 0.3
agg_dropout: 0.4
dropout: 0.1
