"""SetFit's side of beside_setfit.py, with its paper's settings: 20 rounds of pairs, one epoch, batches of 16."""

import json
import sys
from pathlib import Path

from datasets import Dataset
from pyarrow import parquet
from setfit import SetFitModel, Trainer, TrainingArguments


def main() -> None:
    name, sample, test, seed, score = sys.argv[1:]
    rows, tested = (parquet.read_table(path, columns=["text", "label"]).to_pydict() for path in (sample, test))
    model = SetFitModel.from_pretrained(name)
    quiet = {"output_dir": str(Path(score).parent), "report_to": "none", "save_strategy": "no"}
    arguments = TrainingArguments(num_iterations=20, seed=int(seed), **quiet)
    Trainer(model, arguments, Dataset.from_dict(rows)).train()
    right = sum(guess == label for guess, label in zip(model.predict(tested["text"]), tested["label"], strict=True))
    Path(score).write_text(json.dumps(int(right) / len(tested["label"])))


if __name__ == "__main__":
    main()
