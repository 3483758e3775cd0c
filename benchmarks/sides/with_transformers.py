"""Fine-tuning a whole encoder with plain `transformers`, and none of BranchFiT's code.

The recipe is the usual one: a linear layer on the mean state, AdamW, batches of 32 rows of like length, a warm-up over
a tenth of the steps and then a linear decay.
"""

import json
import sys
import time
from pathlib import Path

import torch
from pyarrow import parquet
from transformers import AutoModel, AutoTokenizer, get_linear_schedule_with_warmup
from transformers.trainer_pt_utils import get_length_grouped_indices

from benchmarks.sides.precision import mixed_precision
from benchmarks.suite.embeddings import prefix_of

BATCH = 32
MOST_TOKENS = 256
# The new layer starts from nothing, and would lag behind at the encoder's rate.
HEAD_RATE_FACTOR = 10


class Classifier(torch.nn.Module):
    def __init__(self, name: str, classes: int) -> None:
        super().__init__()
        self.prefix = prefix_of(name)
        self.tokenizer = AutoTokenizer.from_pretrained(name)
        # The mean, since sentence encoders were trained for it, and not for their first token's pooler.
        self.encoder = AutoModel.from_pretrained(name).float()
        self.head = torch.nn.Sequential(
            torch.nn.Dropout(0.1), torch.nn.Linear(self.encoder.config.hidden_size, classes)
        )

    def tokenised(self, texts: list[str], **options: object):
        longest = min(MOST_TOKENS, self.encoder.config.max_position_embeddings)
        return self.tokenizer([self.prefix + text for text in texts], truncation=True, max_length=longest, **options)

    def forward(self, texts: list[str]) -> torch.Tensor:
        batch = self.tokenised(texts, padding=True, return_tensors="pt").to(self.encoder.device)
        mask = batch["attention_mask"].unsqueeze(-1)
        with mixed_precision(mask.device):
            states = self.encoder(**batch).last_hidden_state
        return self.head((states.float() * mask).sum(1) / mask.sum(1))


def train(model: Classifier, texts: list[str], targets: torch.Tensor, rate: float, epochs: int) -> None:
    groups = [
        {"params": model.encoder.parameters()},
        {"params": model.head.parameters(), "lr": HEAD_RATE_FACTOR * rate},
    ]
    optimizer = torch.optim.AdamW(groups, lr=rate, weight_decay=0.01, fused=True)
    lengths = list(map(len, model.tokenised(texts)["input_ids"]))
    steps = epochs * -(-len(texts) // BATCH)
    schedule = get_linear_schedule_with_warmup(optimizer, steps // 10, steps)
    model.train()
    for _ in range(epochs):
        for rows in torch.tensor(get_length_grouped_indices(lengths, BATCH)).split(BATCH):
            logits = model([texts[row] for row in rows])
            torch.nn.functional.cross_entropy(logits, targets[rows].to(logits.device)).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()


@torch.no_grad()
def predict(model: Classifier, texts: list[str]) -> list[int]:
    model.eval()
    order = torch.tensor(list(map(len, texts))).argsort()
    numbers = torch.cat([model([texts[row] for row in rows]).argmax(1).cpu() for rows in order.split(BATCH)])
    return numbers[order.argsort()].tolist()


def main() -> None:
    name, rate, epochs, labelled, scored, answers = sys.argv[1:]
    rows = parquet.read_table(labelled).to_pydict()
    classes = sorted(set(rows["label"]))
    torch.manual_seed(0)
    model = Classifier(name, len(classes)).to("cuda" if torch.cuda.is_available() else "cpu")
    train(model, rows["text"], torch.tensor(list(map(classes.index, rows["label"]))), float(rate), int(epochs))
    began, began_on_cpu = time.perf_counter(), time.process_time()
    guesses = [classes[number] for number in predict(model, parquet.read_table(scored)["text"].to_pylist())]
    times = {"scoring_seconds": time.perf_counter() - began, "scoring_cpu_seconds": time.process_time() - began_on_cpu}
    Path(answers).write_text(json.dumps({"guesses": guesses} | times))


if __name__ == "__main__":
    main()
