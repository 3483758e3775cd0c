"""The tokenizer and encoder that a stage starts from: pretrained, moved to a new vocabulary, or random."""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from torch import Tensor

from branchfit.cache import cache_folder
from branchfit.console import log
from branchfit.core.context import Context
from branchfit.core.planning.suitability import unsuited
from branchfit.core.planning.vocabulary import move_rows, new_tokenizer
from branchfit.errors import BranchFitError
from branchfit.nn.encoders import build_encoder
from branchfit.nn.encoders.base import Encoder
from branchfit.settings.refusals import refusals
from branchfit.settings.run import Settings
from branchfit.store.encoder import SavedEncoder, save_encoder
from branchfit.store.named import find_named, pair_encoder
from branchfit.text.coverage import pieces_per_letter
from branchfit.text.tokenizer import Document


def find_pretrained(settings: Settings) -> SavedEncoder | None:
    """A hub model or a pair is first put together in the cache, so that every encoder is a folder."""
    cache = cache_folder(settings.cache)
    found = [find_named(location, cache, settings.tokenizer.prefix) for location in settings.pretrained_locations]
    if reason := next(refusals(settings, found), None):
        raise BranchFitError(reason)
    return pair_encoder(found, cache) if found[1:] else next(iter(found), None)


class StartingPoint:
    def __init__(
        self,
        context: Context,
        pretrained: SavedEncoder | None,
        documents: Callable[[], Iterable[Document]],
        content: str,
    ) -> None:
        self._settings, self._pretrained = context.settings, pretrained
        wanted = self._settings.tokenizer
        if pretrained and not (wanted.vocab_size or wanted.path):
            self.tokenizer = pretrained.tokenizer
        else:
            old = pretrained.tokenizer if pretrained else None
            self.tokenizer = new_tokenizer(wanted, documents, content, context.cache, old)
        self.warnings: list[str] = []
        if not pretrained or self._moves_vocabulary:
            self._fit = pieces_per_letter(self.tokenizer, documents())
        else:
            self._fit = pretrained.manifest.pieces_per_letter
            if warning := unsuited(pretrained, documents()):
                self.warnings.append(warning)
                log.warning(warning)

    @property
    def _moves_vocabulary(self) -> bool:
        return self._pretrained is not None and self._pretrained.tokenizer.fingerprint != self.tokenizer.fingerprint

    def encoder(self) -> Encoder:
        vocabulary = self.tokenizer.vocabulary
        if self._pretrained is None:
            assert self._settings.encoder is not None
            direction = {"direction": self._settings.direction} if self._settings.direction else {}
            return build_encoder(self._settings.encoder.model_copy(update=direction), len(vocabulary))
        encoder = self._pretrained.load()
        if not self._moves_vocabulary:
            return encoder
        weights = encoder.state_dict()
        weights["embedding"] = move_rows(weights["embedding"], self._pretrained.tokenizer.vocabulary, vocabulary)
        moved = build_encoder(self._pretrained.manifest.encoder, len(vocabulary))
        moved.load_state_dict(weights)
        return moved

    def decoder(self) -> dict[str, Tensor] | None:
        decoder = self._pretrained.load_decoder() if self._pretrained else None
        if self._pretrained and decoder and self._moves_vocabulary:
            return {
                "bias": move_rows(decoder["bias"], self._pretrained.tokenizer.vocabulary, self.tokenizer.vocabulary)
            }
        return decoder

    def save_trained(self, folder: Path, encoder: Encoder, decoder: Mapping[str, Tensor] | None = None) -> SavedEncoder:
        save = self._settings.save
        name = save.name or self._name(encoder)
        return save_encoder(folder, encoder, self.tokenizer, name, self._fit, decoder, save.half, trained=True)

    def _name(self, encoder: Encoder) -> str:
        """It names no file, since a model may travel further than its data should."""
        done = {"pretrain": "pretrained", "finetune": "fine-tuned", "classifier": "trained with a classifier"}
        sizes = "/".join(map(str, encoder.widths))
        spec = encoder.spec.model_dump()
        way = {"backward": "backward ", "both": "two-way "}.get(spec.get("direction", ""), "")
        origin = self._pretrained.manifest.name if self._pretrained else f"{way}{spec['kind']} {sizes}"
        return f"{origin}, {done[self._settings.stage]}"
