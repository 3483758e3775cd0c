vocab_size: null
path: null
sample_characters: 20000000
prefix: null
