source:
  path: Salesforce/wikitext
  name: wikitext-103-raw-v1
  validation: validation
