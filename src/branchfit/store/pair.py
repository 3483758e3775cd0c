"""`pretrained=[forward,backward]`: two language models become one encoder's folder in the cache."""

from collections.abc import Sequence
from pathlib import Path

from branchfit.cache import cached_entry
from branchfit.files import digest
from branchfit.nn.encoders.awd_lstm import Pair, PairSpec
from branchfit.store.encoder import SavedEncoder, save_encoder


def pair_encoder(models: Sequence[SavedEncoder], cache: Path) -> SavedEncoder:
    """The two may come in either order."""
    by_direction = {model.manifest.encoder.model_dump()["direction"]: model for model in models}
    forward, backward = by_direction["forward"], by_direction["backward"]
    name = f"{forward.manifest.name} + {backward.manifest.name}"

    def build(folder: Path) -> None:
        sides = {direction: model.manifest.encoder for direction, model in by_direction.items()}
        pair = Pair(PairSpec.model_validate({"kind": "pair", **sides}), forward.manifest.vocab_size)
        pair.ahead.load_state_dict(forward.load().state_dict())
        pair.behind.load_state_dict(backward.load().state_dict())
        save_encoder(folder, pair, forward.tokenizer, name, forward.manifest.pieces_per_letter)

    key = digest(forward.fingerprint, backward.fingerprint, name)[:32]
    return SavedEncoder(cached_entry(cache / "encoders" / key, build))
