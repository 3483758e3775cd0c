"""`stage=pretrain` and `stage=finetune`."""
