"""`pretrained=hf:…`: a transformers checkpoint, or a pushed model, becomes an encoder's folder in the cache, once."""

from collections.abc import Iterator
from contextlib import contextmanager
from logging import CRITICAL
from pathlib import Path
from typing import Any

import torch
from pydantic import ValidationError
from tokenizers import normalizers
from torch import Tensor

from branchfit.cache import cached_entry, is_whole, note_use
from branchfit.console import log
from branchfit.errors import BranchFitError
from branchfit.files import contents, digest, file_digest
from branchfit.nn.encoders.base import LayerSelection
from branchfit.nn.encoders.hub import HubEncoder, HubSpec, find_blocks, language_model_class, safe_config, without_code
from branchfit.nn.encoders.pooling import NormalizeSpec, Pooling, PoolingSpec
from branchfit.nn.randomness import BUILDING_LAYERS, global_generators_kept
from branchfit.runtime.hub_tokenizer import Frame
from branchfit.spec import first_problem
from branchfit.store.encoder import SavedEncoder, save_encoder
from branchfit.store.hub.checkpoint import CONFIG_FILE, TRANSFORMER_FILE, Checkpoint, HubCheckpoint
from branchfit.store.hub.download import Repository
from branchfit.store.hub.pooling import includes_prompt, stated_pooling, step_weights
from branchfit.store.hub.prefixes import expected_prefix
from branchfit.store.hub.pushed import pushed_model
from branchfit.text.hub import HubTokenizer

# Attention's cost for each token grows with the window, and a classifier gains little from a longer one.
_LONGEST_WINDOW = 1024
# Part of an entry's key. An entry from before it may have been made from an incomplete download.
_CONVERSION = 2


def hub_encoder(location: str, prefix: str | None, cache: Path) -> SavedEncoder:
    """`location` is `owner/name[@revision]` or a folder. A name that the cache has is not looked up again."""
    folder = Path(location).expanduser()
    if (folder / CONFIG_FILE).is_file():
        return _from_folder(folder.resolve(), prefix, cache)
    unchecked = _entry(cache, location, prefix)

    def build(target: Path) -> None:
        log.info(f"Fetching hf:{location}")
        repository = _as_first_used(Repository(location), unchecked)
        if (pushed := pushed_model(repository)) is None:
            _convert(HubCheckpoint(repository), prefix, target)
        elif prefix is None:
            SavedEncoder(pushed / "encoder").copy_to(target)
        else:
            raise BranchFitError(f"hf:{location} is a saved model, which keeps its prefix: leave out tokenizer.prefix")

    try:
        return SavedEncoder(cached_entry(_entry(cache, location, prefix, _CONVERSION), build))
    except BranchFitError as error:
        if not is_whole(unchecked):
            raise
        log.warning(f"a copy that an earlier release cached is used until it can be checked: {error}")
        note_use(unchecked)
        return SavedEncoder(unchecked)


def _from_folder(folder: Path, prefix: str | None, cache: Path) -> SavedEncoder:
    checkpoint = Checkpoint(folder.name, folder)
    with _reading(checkpoint):
        names = checkpoint.known_names()
        files = [*contents(folder), *checkpoint.module_files()]
    digests = {name: file_digest(folder / name) for name in sorted(files) if (folder / name).is_file()}

    def build(target: Path) -> None:
        log.info(f"Reading hf:{folder}")
        _convert(checkpoint, prefix, target)

    return SavedEncoder(cached_entry(_entry(cache, digests, names, prefix, _CONVERSION), build))


def _entry(cache: Path, *key: object) -> Path:
    return cache / "encoders" / digest(*key)[:32]


def _as_first_used(repository: Repository, earlier: Path) -> Repository:
    """A branch may have moved on since an `earlier` entry was made, and heads that learned on that would not fit."""
    if not is_whole(earlier):
        return repository
    name, _, commit = SavedEncoder(earlier).manifest.name.partition("@")
    has_moved = name == repository.name and repository.commit and not repository.commit.startswith(commit)
    return Repository(f"{name}@{commit}") if has_moved else repository


@global_generators_kept()
def _convert(checkpoint: Checkpoint, prefix: str | None, target: Path) -> None:
    from transformers import AutoTokenizer

    with _reading(checkpoint):
        description = checkpoint.read_json(CONFIG_FILE)
        if not description:
            raise BranchFitError("it has no config.json, so it is no transformers model: choose another")
        config = safe_config(description)
        objective = _objective(config)
        library = AutoTokenizer.from_pretrained(checkpoint.folder, config=config, trust_remote_code=False)
        _refuse_unfit_tokenizer(library)
        if checkpoint.read_json(TRANSFORMER_FILE).get("do_lower_case"):
            _add_lower_case(library.backend_tokenizer)
        pooling = stated_pooling(checkpoint)
    checkpoint.fetch_weights()
    with BUILDING_LAYERS, _reading(checkpoint):
        model, report = language_model_class(objective).from_pretrained(
            checkpoint.folder, config=config, dtype=torch.float32, trust_remote_code=False, output_loading_info=True
        )
        if any(key.startswith(f"{model.base_model_prefix}.") for key in report["missing_keys"]):
            raise BranchFitError(
                f"its weights do not fit the {config.model_type} of transformers, and BranchFiT runs no code from "
                "a model: choose another"
            )
        if not checkpoint.has_whole_modules():
            raise BranchFitError("a folder of its modules lacks files: download all of it")
        prefix = expected_prefix(checkpoint, model) if prefix is None else prefix
        tokenizer = _tokenizer(library, prefix, is_embedding_model=pooling is not None)
        probe = torch.from_numpy(tokenizer.encode([("A probe, 1 2 3",)])[0]).long()[None]
        if objective == "causal" and _sees_ahead(model.base_model, probe):
            objective = "none"
        spec = HubSpec(
            kind="hub",
            config=without_code(description),
            objective=objective,
            window=_window(checkpoint, model.base_model, library.model_max_length),
            opening=tokenizer.frame.opening,
            closing=tokenizer.frame.closing,
            mask=library.mask_token_id,
        )
        # Only now, since the spec refuses a prefix that makes the probe too long for the model.
        spec = spec.model_copy(update={"final": _final_parameters(model.base_model, probe)})
        encoder = HubEncoder(spec, len(library))
        encoder.model.load_state_dict(model.base_model.state_dict(), assign=True)
        _check(encoder.eval(), model.base_model, probe, len(library))
        if pooling:
            skipped = 0 if includes_prompt(checkpoint) else _prompt_length(library, prefix)
            _add_pooling(encoder, pooling.model_copy(update={"skipped": skipped}), checkpoint, probe)
    has_head = not report["missing_keys"] and (
        objective == "causal" or (objective == "masked" and spec.mask is not None)
    )
    in_encoder = set(model.base_model.parameters())
    head = {name: weight for name, weight in model.named_parameters() if weight not in in_encoder}
    save_encoder(target, encoder, tokenizer, checkpoint.name, None, head if has_head else None)


def _add_pooling(encoder: HubEncoder, pooling: PoolingSpec, checkpoint: Checkpoint, probe: Tensor) -> None:
    encoder.spec = encoder.spec.model_copy(update={"unit_length": pooling.steps[-1:] == (NormalizeSpec(),)})
    if not pooling.is_plain_mean:
        encoder.pooling = Pooling(pooling)
        encoder.pooling.load_state_dict(step_weights(checkpoint))
        # It fails if the modules' sizes do not fit one another.
        encoder.pooling(torch.zeros(*probe.shape, encoder.widths[-1]), torch.ones_like(probe, dtype=torch.bool))
        encoder.spec = encoder.spec.model_copy(update={"pooling": pooling})


def _prompt_length(library: Any, prefix: str) -> int:
    """As sentence-transformers counts it: by itself, with the markers that open a text."""
    ids = library(prefix)["input_ids"] if prefix else []
    return len(ids) - (bool(ids) and ids[-1] in library.all_special_ids)


def _add_lower_case(backend: Any) -> None:
    if backend.normalizer is None:
        backend.normalizer = normalizers.Lowercase()
    elif "A" in backend.normalizer.normalize_str("A"):
        backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), backend.normalizer])


@contextmanager
def _reading(checkpoint: Checkpoint) -> Iterator[None]:
    """Keep the library's reports off the terminal, and make each of its complaints one line."""
    from transformers.utils import logging

    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity(CRITICAL)
    logging.disable_progress_bar()
    try:
        yield
    except (BranchFitError, ValidationError) as error:
        reason = first_problem(error) if isinstance(error, ValidationError) else error
        raise BranchFitError(f"hf:{checkpoint.name} cannot be used, as {reason}") from None
    except Exception as error:
        cause = " ".join(str(error).split())[:300]
        raise BranchFitError(
            f"hf:{checkpoint.name} does not load ({cause}): check its files, or choose another model"
        ) from None
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()


def _objective(config: Any) -> Any:
    import transformers

    if not config.is_encoder_decoder:
        if type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False):
            return "masked"
        if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            return "causal"
    raise BranchFitError(f"{config.model_type} is neither a masked nor a causal text model: choose one that is")


@torch.no_grad()
def _sees_ahead(model: Any, probe: Tensor) -> bool:
    """Each architecture has its own setting for this, so only a trial tells."""
    ids = probe.repeat(2, 1)
    ids[1, -3:] = probe[0, 1]
    states = model(input_ids=ids, attention_mask=torch.ones_like(ids)).last_hidden_state[:, :-3]
    return bool((states[0] - states[1]).norm() > 1e-4 * states[0].norm())


def _refuse_unfit_tokenizer(library: Any) -> None:
    if not hasattr(library, "backend_tokenizer"):
        raise BranchFitError("its tokenizer gives no offsets into the text: choose a model with a tokenizer.json")
    if len(library) <= len(library.all_special_ids):
        raise BranchFitError("it has no tokenizer: save the tokenizer beside the model")


def _tokenizer(library: Any, prefix: str, is_embedding_model: bool) -> HubTokenizer:
    def plain(text: str) -> list[int]:
        return list(library.encode(text, add_special_tokens=False))

    framed = library("a", return_special_tokens_mask=True)
    ids, marked = framed["input_ids"], framed["special_tokens_mask"]
    opening, closing = ids[: marked.index(0)], ids[len(ids) - marked[::-1].index(0) :]
    # Without a marker an empty text has no token, and a causal model spends the first word as its attention's sink.
    starts = [index for index in (library.bos_token_id, library.eos_token_id) if index is not None]
    marker = starts[:1] or plain("\n")
    # An embedding model's vectors are of texts as its own tokenizer frames them.
    opening = [*(opening or ([] if is_embedding_model else marker)), *plain(prefix.rstrip(" "))]
    frame = Frame(
        opening=tuple(opening),
        blank=() if opening or closing else tuple(marker),
        gap=prefix[len(prefix.rstrip(" ")) :],
        between=tuple(plain("\n") if library.sep_token_id is None else [library.sep_token_id]),
        closing=tuple(closing),
        reserved=tuple(sorted(library.all_special_ids)),
        unknown=library.unk_token_id,
    )
    if not (opening or marker or (is_embedding_model and closing)):
        raise BranchFitError("its tokenizer has no marker to open a text with: give one as tokenizer.prefix")
    return HubTokenizer(library.backend_tokenizer.to_str(), frame)


def _window(checkpoint: Checkpoint, model: Any, stated: int) -> int:
    positions = getattr(model.config, "max_position_embeddings", None)
    # RoBERTa and its kin count positions from just past the padding's id.
    unused = getattr(getattr(getattr(model, "embeddings", None), "position_embeddings", None), "padding_idx", None)
    if positions and unused is not None:
        positions -= unused + 1
    trained_on = checkpoint.read_json(TRANSFORMER_FILE).get("max_seq_length")
    return int(min(limit for limit in (_LONGEST_WINDOW, stated, positions, trained_on) if limit and limit > 0))


@torch.enable_grad()
def _final_parameters(model: Any, probe: Tensor) -> tuple[str, ...]:
    """Those that the last block's output does not depend on. Neither their names nor their order tell."""
    blocks, outputs = find_blocks(model), []
    with blocks[-1].register_forward_hook(lambda block, inputs, output: outputs.append(output)):
        model(input_ids=probe)
    known = {*blocks.parameters(), *model.get_input_embeddings().parameters()}
    others = {name: weight for name, weight in model.named_parameters() if weight not in known}
    if not others:
        return ()
    top = outputs[0] if isinstance(outputs[0], Tensor) else outputs[0][0]
    gradients = torch.autograd.grad(top.sum(), list(others.values()), allow_unused=True)
    return tuple(name for name, gradient in zip(others, gradients, strict=True) if gradient is None)


@torch.no_grad()
def _check(encoder: HubEncoder, model: Any, probe: Tensor, vocab_size: int) -> None:
    """Hundreds of architectures can come this far, and a few of them break an encoder's contract."""
    if vocab_size > len(model.get_input_embeddings().weight):
        raise BranchFitError("its tokenizer has more tokens than its embedding has rows: choose another model")
    ids = torch.cat([probe, probe[:, -1:]], 1).repeat(2, 1)
    mask = torch.ones_like(ids, dtype=torch.bool)
    mask[0, -1] = False
    reading = LayerSelection((0, len(encoder.widths) - 1))
    padded = encoder(ids, mask, reading)
    alone = [encoder(probe, mask[:1, :-1], reading)[0], model(input_ids=probe).last_hidden_state]
    for ours, theirs in zip(padded, alone, strict=True):
        if not torch.allclose(ours[:1, :-1], theirs, atol=1e-3, rtol=1e-3):
            raise BranchFitError("its states change with a batch's padding: choose another model")
