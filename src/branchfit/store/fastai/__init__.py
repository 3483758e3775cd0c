"""fastai's language models, turned into an encoder's folder."""
