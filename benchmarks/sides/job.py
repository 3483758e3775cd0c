"""One timed piece of work, which a side does in a process of its own."""

import json
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch

STREAMS, WINDOW = 64, 70
LM_STEPS = {"cpu": 4, "cuda": 100}
HEAD_EPOCHS, LAST_PHASE_EPOCHS = 20, 10
ONE_AT_A_TIME = {"short": 300, "reviews": 10}


class LstmSize(NamedTuple):
    vocabulary: int
    embedding: int
    hidden: int


@dataclass
class Job:
    folder: str
    """Holds the texts, and the models that were made beforehand."""
    device: str
    threads: int
    work: str = ""
    reviews: int = 0
    """How many texts to read."""
    precision: str = "auto"
    batch: int = 0
    """fastai's, for predicting."""
    whole: bool = False
    """Run every epoch, rather than time one and multiply."""
    small: bool = False
    encoder: str = ""
    """The transformer's name on the hub."""
    texts: str = ""
    """Which it reads: short or reviews."""

    @property
    def lstm(self) -> LstmSize:
        return LstmSize(400, 16, 24) if self.small else LstmSize(30_000, 400, 1152)

    def rows(self, name: str = "reviews") -> tuple[list[str], list[str]]:
        """Texts and labels."""
        texts, labels = json.loads((Path(self.folder) / f"{name}.json").read_bytes())
        return texts[: self.reviews], labels[: self.reviews]


@dataclass
class Timing:
    seconds: float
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
