kind: regression
