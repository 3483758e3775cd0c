"""One timed piece of work, which a side does in a process of its own."""

import json
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

VOCABULARY, STREAMS, WINDOW = 30_000, 64, 70
LM_STEPS = {"cpu": 4, "cuda": 100}
HEAD_EPOCHS, LAST_PHASE_EPOCHS = 20, 10
HUB_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
ONE_AT_A_TIME = 300


@dataclass
class Job:
    work: str
    folder: str
    """Holds the reviews, and the models that were made beforehand."""
    reviews: int
    device: str
    threads: int
    precision: str
    batch: int
    """fastai's, for predicting."""
    whole: bool
    """Run every epoch, rather than time one and multiply."""
    texts: str = ""
    """Which a transformer reads: short or cut."""

    def rows(self, name: str = "reviews") -> tuple[list[str], list[str]]:
        """Texts and labels."""
        texts, labels = json.loads((Path(self.folder) / f"{name}.json").read_bytes())
        return texts[: self.reviews], labels[: self.reviews]


@dataclass
class Timing:
    seconds: float
    tokens: int = 0
    """Read in one pass over the texts, by this side's tokenizer."""
    one_text: float = 0
    """Seconds for a call with one text."""


def now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def answer(works: dict[str, Callable[[Job], Timing]]) -> None:
    job = Job(**json.loads(sys.argv[1]))
    torch.set_num_threads(job.threads)
    torch.manual_seed(0)
    timing = vars(works[job.work](job))
    if job.device == "cuda":
        timing["megabytes"] = torch.cuda.max_memory_allocated() / 1e6
    (Path(job.folder) / "timing.json").write_text(json.dumps(timing))
