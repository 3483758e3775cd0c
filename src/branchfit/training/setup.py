"""From settings to what they name: the stage, its inputs and its pretrained model."""

from dataclasses import dataclass

from branchfit.console import log
from branchfit.core.context import Context
from branchfit.data.inputs import DataSettings, Inputs
from branchfit.data.readers.records import column_key
from branchfit.data.readers.rows import find_cell
from branchfit.errors import BranchFitError, listing
from branchfit.settings.run import Settings
from branchfit.store.encoder import AUTO, SavedEncoder
from branchfit.store.hub.download import DownloadError
from branchfit.training.automatic import suited_encoder
from branchfit.training.classifier.self_training.stage import SelfTrainingStage
from branchfit.training.classifier.stage import ClassifierStage
from branchfit.training.classifier.zero_shot import ZeroShotStage
from branchfit.training.language.imitation import ImitationStage
from branchfit.training.language.stage import LanguageStage
from branchfit.training.stage import Stage
from branchfit.training.starting_point import find_pretrained


@dataclass(frozen=True)
class Setup:
    context: Context
    """With the encoder that `pretrained=auto` chose, and the precision that suits it."""
    kind: type[Stage]
    inputs: Inputs
    pretrained: SavedEncoder | None

    def stage(self) -> Stage:
        return self.kind(self.context, self.inputs, self.pretrained)


def set_up(context: Context) -> Setup:
    settings, kind = context.settings, _stage_of(context.settings)
    # What a sweep's trials never score, nobody can choose among them by.
    inputs = Inputs(settings.data, [role for role in kind.roles if not (settings.trial and role == "test")])
    # Before any download, so that a mistake in the file is named at once.
    if issubclass(kind, ClassifierStage):
        inputs.table("train", settings.task)
    if is_automatic := settings.pretrained == AUTO:
        settings = settings.model_copy(update={"pretrained": suited_encoder(settings, inputs)})
    try:
        pretrained = find_pretrained(settings)
    except DownloadError as error:
        if is_automatic:
            raise BranchFitError(f"{error}. pretrained=bundled needs no download, and knows only English") from None
        raise
    compute = context.compute.suited_to(pretrained.manifest.encoder) if pretrained else context.compute
    return Setup(Context(settings, context.ranks, compute), kind, inputs, pretrained)


def _stage_of(settings: Settings) -> type[Stage]:
    if settings.trains_language_model:
        return ImitationStage if settings.imitation.teacher else LanguageStage
    if settings.data.classes and not _has_labels(settings):
        return ZeroShotStage
    return SelfTrainingStage if settings.self_training_rounds else ClassifierStage


def _has_labels(settings: Settings) -> bool:
    data = settings.data
    if not (source := Inputs(data, ["train"]).sources.get("train")):
        return False
    columns: dict[str, None] = {}
    has_column = False
    for record in source.records(data.text):
        cells = [find_cell(record, column) for column in data.label]
        if any(str(cell or "").strip() for cell in cells):
            return True
        columns |= dict.fromkeys(record.cells)
        has_column |= any(cell is not None for cell in cells)
    if not has_column and data.label != DataSettings().label:
        # The reader will name the column that is missing.
        return True
    if not has_column and (others := [name for name in columns if column_key(name) not in map(column_key, data.text)]):
        log.warning(
            f"{source.name} has no column 'label', so no label is used. "
            f"If {listing(others)} holds them, name it with --label"
        )
    return False
