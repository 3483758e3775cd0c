language: en
holdout: 0.001
source:
  path: wikimedia/wikipedia
  name: 20231101.${data.language}
