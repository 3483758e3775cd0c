kind: wandb
project: null
entity: null
name: null
offline: false
private: false
artifacts: true
