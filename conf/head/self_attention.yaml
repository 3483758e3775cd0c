kind: self_attention
att_width: 350
rows: 30
hidden: 64
penalty: 1
dropout: 0.4
