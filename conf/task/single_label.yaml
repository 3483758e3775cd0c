kind: single_label
class_weights: null
positive_label: null
threshold: auto
