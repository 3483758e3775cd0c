kind: last
index: null
cells: false
standardise: true
