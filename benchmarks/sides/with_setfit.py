"""SetFit's side of the benchmarks, with its paper's settings: 20 rounds of pairs, one epoch, batches of 16."""

import json
import sys
import time
from pathlib import Path

import torch
from datasets import Dataset
from pyarrow import parquet
from setfit import SetFitModel, Trainer, TrainingArguments

from benchmarks.sides.precision import mixed_precision


def skip_padding(model: SetFitModel) -> None:
    """Its blocks' matrices multiply only the real tokens. No result reads the padding, which is over half the work."""
    body = model.model_body[0].auto_model
    masks = []

    def packed(_: torch.nn.Module, inputs: tuple[torch.Tensor]) -> torch.Tensor:
        return inputs[0][masks[-1]]

    def padded(_: torch.nn.Module, __: object, output: torch.Tensor) -> torch.Tensor:
        return output.new_zeros(*masks[-1].shape, output.shape[-1]).index_put_((masks[-1],), output)

    model.model_body[0].register_forward_pre_hook(lambda _, inputs: masks.append(inputs[0]["attention_mask"].bool()))
    for module in body.encoder.modules():
        if isinstance(module, torch.nn.Linear):
            module.register_forward_pre_hook(packed)
            module.register_forward_hook(padded)


def main() -> None:
    name, sample, test, seed, score, padding = sys.argv[1:]
    rows, tested = (parquet.read_table(path, columns=["text", "label"]).to_pydict() for path in (sample, test))
    model = SetFitModel.from_pretrained(name)
    if padding == "skipped":
        skip_padding(model)
        body = model.model_body[0].auto_model
        body.forward = mixed_precision(body.device)(body.forward)
    quiet = {"output_dir": str(Path(score).parent), "report_to": "none", "save_strategy": "no"}
    arguments = TrainingArguments(num_iterations=20, seed=int(seed), **quiet)
    Trainer(model, arguments, Dataset.from_dict(rows)).train()
    began = time.perf_counter()
    guesses = model.predict(tested["text"], as_numpy=True).tolist()
    Path(score).write_text(json.dumps({"guesses": guesses, "scoring_seconds": time.perf_counter() - began}))


if __name__ == "__main__":
    main()
