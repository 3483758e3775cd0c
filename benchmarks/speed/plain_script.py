"""What a user would write without BranchFiT: sentence-transformers, then logistic regression."""

import csv
import sys

from sentence_transformers import SentenceTransformer
from sklearn.linear_model import LogisticRegression

name, path = sys.argv[1:]
with open(path, encoding="utf-8", newline="") as file:
    texts, labels = zip(*((row["text"], row["label"]) for row in csv.DictReader(file)), strict=True)
LogisticRegression(max_iter=1000).fit(SentenceTransformer(name, device="cpu").encode(list(texts)), labels)
