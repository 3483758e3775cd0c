"""Create BranchFiT's dashboard in a W&B project: python sweeps/dashboard.py ENTITY/PROJECT"""

import argparse

import wandb
import wandb_workspaces.reports.v2 as panels
from wandb_workspaces.workspaces import Section, Workspace

from branchfit.fitting.parts.hybrid import PARTS
from branchfit.tracking.wandb.charts import CONFUSION_MATRIX, PR_CURVES

SCORES = ("accuracy", "macro_f1", "average_precision")


def curve(title: str, *metrics: str, log: bool = False) -> panels.LinePlot:
    return panels.LinePlot(title=title, y=list(metrics), log_y=log)


def curves(title: str, pattern: str) -> panels.LinePlot:
    """For metrics whose number depends on the run: layer groups and layers."""
    return panels.LinePlot(title=title, metric_regex=pattern)


def chart(key: str, kind: tuple[str, dict[str, str]], title: str) -> panels.CustomChart:
    query = {"summaryTable": {"tableKey": f"{key}_table"}}
    return panels.CustomChart(query=query, chart_name=kind[0], chart_fields=kind[1], chart_strings={"title": title})


def results(split: str) -> Section:
    beside_baselines = [
        panels.BarPlot(title=score, metrics=[f"{model}{split}/{score}" for model in ("", "tfidf/", "majority/")])
        for score in SCORES
    ]
    return Section(
        name=f"Classifier on {split}",
        is_open=True,
        panels=[
            *beside_baselines,
            chart(f"{split}/confusion_matrix", CONFUSION_MATRIX, "Confusion matrix"),
            chart(f"{split}/pr_curves", PR_CURVES, "Precision and recall"),
            panels.WeavePanelSummaryTable(table_name=f"{split}/mistakes"),
        ],
    )


def dashboard(entity: str, project: str) -> Workspace:
    training = [
        curve("Loss", "train/loss", "validation/loss"),
        curves("Rate of each layer group", r"^lr/group_\d+$"),
        curve("Tokens a second, over all ranks", "train/tokens_per_second"),
    ]
    language_model = [
        curve("Perplexity", "train/perplexity", "validation/perplexity", log=True),
        panels.BarPlot(title="Before and after", metrics=["validation/perplexity_before", "validation/perplexity"]),
    ]
    classifier = [
        *(curve(f"Validation {score}", f"validation/{score}") for score in SCORES),
        curves("Each layer's share of the mix", r"^mix/"),
        panels.BarPlot(title="Weights of the hybrid head's parts", metrics=[f"parts/{part}" for part in PARTS]),
    ]
    sweeps = [
        panels.ParameterImportancePlot(with_respect_to=metric)
        for metric in ("validation/perplexity", "validation/macro_f1")
    ]
    sections = [
        Section(name="Training", panels=training, is_open=True),
        Section(name="Language model", panels=language_model, is_open=True),
        Section(name="Classifier", panels=classifier, is_open=True),
        Section(name="Adapter", panels=[curve("Loss", "adapter/loss"), curve("Rate", "lr/adapter")], is_open=True),
        results("validation"),
        results("test"),
        Section(
            name="Explained mistakes, with logger.with_text=true",
            panels=[panels.MediaBrowser(media_keys=["report"], num_columns=1)],
        ),
        Section(name="Sweeps", panels=sweeps),
    ]
    return Workspace(entity=entity, project=project, name="BranchFiT", sections=sections)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", metavar="ENTITY/PROJECT")
    entity, _, project = parser.parse_args().path.partition("/")
    if not entity or not project:
        parser.error("give the project as ENTITY/PROJECT")
    try:
        print(dashboard(entity, project).save().url)
    except wandb.Error as error:
        parser.exit(1, f"error: W&B did not save the dashboard ({error}): check `wandb login` and the project's name\n")


if __name__ == "__main__":
    main()
