"""The speed of a language model, an adapter and prediction on one device, with no download and no data.

    python -m benchmarks device [--device cuda] [--small] [language_model] [adapter] [prediction]

The transformer has MiniLM's shape and random weights, and the texts are random runs of the sample's words, so only the
speeds mean anything. --small shrinks the work, to rehearse on a CPU.
"""

import csv
import os
import random
import tempfile
import time
from pathlib import Path
from statistics import median

import transformers

import branchfit
from benchmarks.common.commands import train
from benchmarks.common.options import parser_of

_SAMPLE = Path(__file__).parents[1] / "data/sample/train.csv"
_MINILM = {"hidden_size": 384, "num_hidden_layers": 6, "num_attention_heads": 12, "intermediate_size": 1536}
_WORDS_A_TEXT = 20


class Bench:
    def __init__(self, folder: Path, device: str, small: bool) -> None:
        self._folder, self._device, self._small = folder, device, small
        with _SAMPLE.open(encoding="utf-8", newline="") as file:
            self._words = sorted(
                {word for row in csv.DictReader(file) for word in row["text"].split() if word.isalpha()}
            )

    def _texts(self, count: int) -> list[str]:
        chooser = random.Random(count)
        return [" ".join(chooser.choices(self._words, k=_WORDS_A_TEXT)) for _ in range(count)]

    def _train(self, name: str, *settings: str) -> float:
        """Gives the whole command's seconds."""
        place = [f"trainer.accelerator={self._device}", "trainer.devices=1", "save.report=false"]
        return train(self._folder / name, *place, *settings)[1].seconds

    def _speed(self, name: str, logged_with: str) -> float:
        """The median of the tokens a second, over the steps that logged that metric."""
        with (self._folder / name / "history.csv").open(encoding="utf-8") as file:
            rows = list(csv.DictReader(file))
        steps = {row["step"] for row in rows if row["metric"] == logged_with}
        return median(
            float(row["value"]) for row in rows if row["metric"] == "train/tokens_per_second" and row["step"] in steps
        )

    def language_model(self) -> str:
        corpus = self._folder / "corpus.txt"
        corpus.write_text("\n".join(self._texts(2000 if self._small else 50_000)), encoding="utf-8")
        streams, steps = (2, 3) if self._small else (128, 100)
        recipe = ["stage=pretrain", "encoder=awd_lstm", f"data.train={corpus}", "data.holdout=0"]
        recipe += ["tokenizer.vocab_size=1000", f"schedule.batch_size={streams}", f"trainer.max_steps={steps}"]
        self._train("lm", *recipe)
        speed = self._speed("lm", "train/loss")
        return (
            f"{speed:,.0f} tokens a second in the full-size AWD-LSTM, with {streams} streams and a vocabulary of 1,000"
        )

    def adapter(self) -> str:
        encoder, labels, rows = self._folder / "minilm", self._folder / "labels.csv", 32 if self._small else 512
        vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *sorted(set(map(str.lower, self._words)))]
        transformers.BertTokenizer({word: at for at, word in enumerate(vocabulary)}).save_pretrained(encoder)
        transformers.BertModel(transformers.BertConfig(**_MINILM)).save_pretrained(encoder)
        with labels.open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows(
                [("text", "label"), *((text, at % 8) for at, text in enumerate(self._texts(rows)))]
            )
        recipe = ["experiment=auto", "schedule=adapter", f"pretrained=hf:{encoder}", f"data.train={labels}"]
        short = ["schedule.adapter.steps=4", "data.holdout=0", "trainer.max_steps=4"] if self._small else []
        seconds = self._train("adapted", *recipe, *short)
        speed = self._speed("adapted", "adapter/loss")
        return f"{speed:,.0f} tokens a second; the whole fit on {rows} rows takes {seconds:.0f} s"

    def prediction(self) -> str:
        if not (self._folder / "adapted").exists():
            self.adapter()
        model, texts = (
            branchfit.load(self._folder / "adapted", device=self._device),
            self._texts(200 if self._small else 20_000),
        )

        def seconds(batch: list[str]) -> float:
            started = time.perf_counter()
            model.predict(batch)
            return time.perf_counter() - started

        one = median(seconds([text]) for text in texts[:50])
        return f"{len(texts) / seconds(texts):,.0f} texts a second in bulk, and {1000 * one:.1f} ms for one"


def main() -> None:
    parts = ("language_model", "adapter", "prediction")
    parser = parser_of(__doc__)
    parser.add_argument("parts", nargs="*", default=parts)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--small", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["BRANCHFIT_CACHE"] = f"{folder}/cache"
        bench = Bench(Path(folder), options.device, options.small)
        for part in options.parts:
            print(f"{part}: {getattr(bench, part)()}", flush=True)
