"""What `pretrained=auto`, `head=auto` and `schedule=auto` choose. It follows from the files alone."""

from itertools import chain, islice

from branchfit.console import log
from branchfit.data.inputs import Inputs
from branchfit.nn.heads import HeadSpec
from branchfit.nn.heads.branching import BranchingSpec
from branchfit.nn.heads.hybrid import VERY_MANY_CLASSES, HybridSpec
from branchfit.settings.refusals import adapter_obstacle
from branchfit.settings.run import Settings
from branchfit.store.encoder import SavedEncoder
from branchfit.store.named import LARGER, encoder_for

# Of each file. A corpus may be far longer.
_TEXTS_READ = 200_000
# Each head with an adapter takes a pass through the upper layers when it predicts.
_MOST_ADAPTED_HEADS = 4


def suited_encoder(settings: Settings, inputs: Inputs) -> str:
    names = [(f"{name} {text}",) for name, text in (settings.data.classes or {}).items()]
    roles = [role for role in ("train", "unlabelled") if next(inputs.documents(role), None)]
    sources = [islice(inputs.documents(role), _TEXTS_READ) for role in roles]
    encoder = encoder_for(*sources) if sources else encoder_for([tuple(chain(*names))])
    return LARGER[encoder] if settings.effort == "best" else encoder


def suited_head(settings: Settings, inputs: Inputs, has_labels: bool) -> HeadSpec:
    """A head whose sizes were set stays as it is."""
    if not (isinstance(settings.head, BranchingSpec) and settings.head.optional):
        return settings.head
    head = settings.head.model_copy(update={"optional": False})
    if not (has_labels and settings.caches_states and head == BranchingSpec()) or settings.data.group:
        return head
    task = settings.task
    columns = zip(*(row.cells for row in inputs.table("train", task)[0]), strict=True)
    classes = ({label for cell in cells if cell is not None for label in task.classes(cell)} for cells in columns)
    if max(map(len, classes), default=0) <= VERY_MANY_CLASSES:
        return head
    log.info(f"With over {VERY_MANY_CLASSES} classes the head is hybrid. head=branching keeps the attention alone")
    return HybridSpec()


def why_no_adapter(settings: Settings, pretrained: SavedEncoder | None) -> str | None:
    if pretrained is None or adapter_obstacle(settings, [type(pretrained.manifest.encoder)]):
        return "an adapter needs the cached states of a frozen transformer"
    if settings.effort == "quick":
        return "the effort is quick"
    if has_many_heads(settings):
        return "many heads share one pass of the encoder only without one"
    return None


def has_many_heads(settings: Settings) -> bool:
    return bool(settings.data.group) or len(settings.task.head_columns(settings.data.label)) > _MOST_ADAPTED_HEADS
