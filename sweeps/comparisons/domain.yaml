description: What fine-tuning the language model on the domain's text is worth.
# language_models.sh makes these models.
overrides: [data=imdb, data.test_sample=3000]
labels: 1000
seeds: 5
configurations:
  general text: pretrained=runs/models/general-forward
  general text, for as many steps: pretrained=runs/models/general-longer
  fine-tuned: pretrained=runs/models/domain-forward
