kind: concat
hidden: 50
dropout: 0.4
hidden_dropout: 0.1
