kind: multi_label
class_weights: null
separators: ",;|"
threshold: auto
