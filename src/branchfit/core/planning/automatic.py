"""What `pretrained=auto` and `schedule=auto` choose. It follows from the files, so a sweep's runs agree."""

from itertools import chain, islice

from branchfit.data.inputs import Inputs
from branchfit.settings.refusals import adapter_obstacle
from branchfit.settings.run import Settings
from branchfit.store.encoder import SavedEncoder
from branchfit.store.named import encoder_for

# Of each file. A corpus may be far longer.
_TEXTS_READ = 200_000
_TEXTS_MEASURED = 300
# The adapter of each fold reads all the rows again. This is 400,000 tokens on an encoder of 12 layers of 384.
_MOST_WORK = 400_000 * 12 * 384**2


def suited_encoder(settings: Settings, inputs: Inputs) -> str:
    names = [(f"{name} {text}",) for name, text in (settings.data.classes or {}).items()]
    roles = [role for role in ("train", "unlabelled") if next(inputs.documents(role), None)]
    sources = [islice(inputs.documents(role), _TEXTS_READ) for role in roles]
    return encoder_for(*sources) if sources else encoder_for([tuple(chain(*names))])


def why_no_adapter(settings: Settings, inputs: Inputs, pretrained: SavedEncoder | None) -> str | None:
    spec, data = settings.schedule.adapter, settings.data
    assert spec is not None
    if pretrained is None or adapter_obstacle(settings, [type(pretrained.manifest.encoder)]):
        return "an adapter needs the cached states of a frozen transformer"
    if data.group or len(settings.task.head_columns(data.label)) > 1:
        return "many heads share one pass of the encoder only without one"
    table = inputs.table("train", settings.task)[0]
    sample = [row.document for row in table[:: max(1, len(table) // _TEXTS_MEASURED)]]
    length = sum(map(len, pretrained.tokenizer.encode(sample))) / len(sample)
    if length > 2 * spec.tokens:
        return "the texts are long (schedule=adapter trains one all the same)"
    pool = islice(inputs.documents("unlabelled"), settings.self_training.rows)
    if (
        length * ((data.sample or len(table)) + sum(1 for _ in pool)) * pretrained.manifest.encoder.work_a_token
        > _MOST_WORK
    ):
        return "there is much text (schedule=adapter trains one all the same)"
    return None
