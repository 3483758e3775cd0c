"""What the loop's model reads of a text: its tokens, and their mean state in a frozen encoder."""

import threading
from collections.abc import Mapping, Sequence

import torch

from branchfit.cache import make_writable_folder, usual_cache_folder
from branchfit.console import log
from branchfit.data.class_names import name_documents
from branchfit.errors import BranchFitError
from branchfit.features.compute import Compute
from branchfit.features.pooling import mean_vectors
from branchfit.features.state_cache import StateCache, document_key
from branchfit.features.states import LiveStates
from branchfit.files import digest
from branchfit.fitting.parts.weighing import Embedded
from branchfit.inference.model import Model
from branchfit.nn.layers import LayersSpec
from branchfit.runtime.legibility import why_unread
from branchfit.store.encoder import AUTO
from branchfit.store.hub.download import DownloadError
from branchfit.store.hub.pooling import pooling_warning
from branchfit.store.named import encoder_for, find_named
from branchfit.text.tokenizer import Document

# Of each field. It bounds the wait for one explanation, and the memory of a pool of long texts.
_CHARACTERS_READ = 2000


def opening(document: Document) -> Document:
    return tuple(field[:_CHARACTERS_READ] for field in document)


class Embedder:
    """Threads may share it."""

    def __init__(self, pretrained: str, documents: Sequence[Document], device: str = "auto") -> None:
        """`documents` decide what `auto` is."""
        self.cache = usual_cache_folder()
        self.name = encoder_for(documents) if pretrained == AUTO else pretrained
        try:
            self.model = Model(find_named(self.name, self.cache).folder, Compute.choose(device))
        except DownloadError as error:
            raise BranchFitError(f"{error}. --pretrained bundled needs no download, and knows only English") from None
        if warning := pooling_warning(self.model.saved.manifest):
            log.warning(warning)
        self.width = self.model.encoder.widths[-1]
        self._selection = LayersSpec().selection(len(self.model.encoder.widths))
        self.tokenising = threading.Lock()
        self._caching = threading.Lock()
        folder = (
            self.cache / "states" / digest(self.model.saved.fingerprint, "means", self.model.compute.precision)[:32]
        )
        make_writable_folder(folder, "BRANCHFIT_CACHE")
        self._means = StateCache(folder, self.width, torch.float32)

    @torch.no_grad()
    def embed(self, documents: Sequence[Document], keep: bool = False) -> Embedded:
        """`keep` adds the means to the cache, which pays for a thousand texts and not for one."""
        if not documents:
            return Embedded(torch.zeros(0, self.width), [])
        with self.tokenising:
            tokens = self.model.tokenizer.encode(list(map(opening, documents)))
        keys = list(map(document_key, tokens))
        means = torch.empty(len(tokens), self.width)
        with self._caching:
            lacking = self._means.lacking(keys) if keep else set(keys)
            if cached := [at for at, key in enumerate(keys) if key not in lacking]:
                means[cached] = self._means.read([keys[at] for at in cached])[:, 0]
        if new := [at for at, key in enumerate(keys) if key in lacking]:
            states = LiveStates(tokens, self.model.encoder, [self._selection], self.model.compute)
            means[new] = mean_vectors(states, new).cpu()
            if keep:
                self._means.add({keys[at]: means[at, None] for at in new})
        return Embedded(means, tokens)

    def why_unread(self, document: Document) -> str | None:
        """A sentence for users, if the encoder cannot read the document."""
        with self.tokenising:
            return why_unread(self.model.tokenizer, opening(document))

    def names(self, classes: Mapping[str, str]) -> Embedded:
        """Each class's name and description, in a task's order, or none if they are codes."""
        return self.embed(name_documents(sorted(classes), classes))
