"""SetFit's side of the benchmarks, with its paper's settings: 20 rounds of pairs, one epoch, batches of 16."""

import json
import sys
import time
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
    began = time.perf_counter()
    guesses = model.predict(tested["text"], as_numpy=True).tolist()
    Path(score).write_text(json.dumps({"guesses": guesses, "scoring_seconds": time.perf_counter() - began}))


if __name__ == "__main__":
    main()
