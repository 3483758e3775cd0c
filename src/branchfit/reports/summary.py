"""The closing summary of a run, read back from its folder."""

import json
import shlex

from rich import box
from rich.console import Console
from rich.table import Table

from branchfit.console import log, printable
from branchfit.settings.run import Settings
from branchfit.tasks.base import Metrics
from branchfit.training.run_folder import RunFolder

_CONTENDERS = {"": "this model", "tfidf/": "TF-IDF", "majority/": "majority class"}


def print_summary(settings: Settings, folder: RunFolder) -> None:
    record, metrics = folder.record(), json.loads(folder.metrics.read_bytes())
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    console.print(f"\nFinished stage={settings.stage} in {printable(str(folder.path))}", style="bold")
    console.print(f"Encoder: {printable(record['encoder'])}")
    if "validation/perplexity" in metrics:
        before, after = metrics["validation/perplexity_before"], metrics["validation/perplexity"]
        console.print(f"Validation perplexity: {before:,.1f} before, {after:,.1f} after")
    elif splits := [split for split in ("validation", "test") if f"{split}/rows" in metrics]:
        console.print(_scores(metrics, splits, settings.task.headline), soft_wrap=False)
    else:
        console.print("Nothing was held out, so there are no scores.")
    if settings.data.source == "sample" and not settings.data.train:
        console.print("The bundled sample is a demonstration. Train on your own rows with data.train=FILE.")
    for warning in record["warnings"]:
        log.warning(warning)
    console.print(f"Next: {printable(_next_command(settings, folder))}")


def _scores(metrics: Metrics, splits: list[str], headline: tuple[str, ...]) -> Table:
    table = Table(box=box.SIMPLE_HEAD)
    table.add_column("rows")
    table.add_column("")
    for name in headline:
        table.add_column(name.replace("_", " ").replace("f1", "F1"), justify="right")
    for split in splits:
        for prefix, contender in _CONTENDERS.items():
            scores = [metrics.get(f"{prefix}{split}/{name}") for name in headline]
            table.add_row(
                "" if prefix else f"{split} ({metrics[f'{split}/rows']:,})",
                contender,
                *("-" if score is None else f"{score:.1%}" for score in scores),
                style=None if prefix else "bold",
            )
    return table


def _next_command(settings: Settings, folder: RunFolder) -> str:
    run = shlex.quote(folder.path.as_posix())
    if not settings.save.encoder:
        return f"cp {run}/model/heads/* YOUR_MODEL/heads/"
    return {
        "pretrain": f"branchfit train stage=finetune pretrained={run} data.train=YOUR_TEXTS.txt",
        "finetune": f"branchfit train stage=classifier pretrained={run} data.train=YOUR_LABELS.csv",
        "classifier": f"branchfit predict {run} YOUR_TEXTS.csv",
    }[settings.stage]
