"""The import of a fastai model: from its files to a folder for `pretrained=`."""

from pathlib import Path

from sentencepiece import SentencePieceProcessor

from branchfit.console import log
from branchfit.errors import BranchFitError
from branchfit.files import atomic, contents
from branchfit.store.encoder import save_encoder
from branchfit.store.fastai.files import Direction, direction_by_name, find_sentencepiece, find_vocabulary, find_weights
from branchfit.store.fastai.pickles import read_vocabulary, read_weights
from branchfit.store.fastai.weights import to_decoder, to_encoder
from branchfit.text.fastai import FastaiSentencePiece, FastaiTokenizer, FastaiWords
from branchfit.text.fastai_rules import Version, version_of


def import_model(
    source: Path,
    out: Path,
    vocab: Path | None = None,
    spm: Path | None = None,
    direction: Direction | None = None,
    rules: Version | None = None,
    language: str = "en",
) -> None:
    if out.exists() and (not out.is_dir() or contents(out)):
        raise BranchFitError(f"{out} already exists: name a new folder as OUT")
    path = find_weights(source, direction)
    weights = read_weights(path)
    direction = direction or direction_by_name(path) or "forward"
    encoder = to_encoder(weights, direction, path)
    sizes = "/".join(map(str, encoder.widths))
    log.info(f"Weights: {path}, a {direction} AWD-LSTM of {sizes}")
    tokenizer = _tokenizer(path, vocab or find_vocabulary(path), spm, rules, language)
    if len(tokenizer.vocabulary) != len(encoder.embedding):
        raise BranchFitError(
            f"the vocabulary has {len(tokenizer.vocabulary):,} tokens and the weights have {len(encoder.embedding):,}: "
            "give --vocab the list that was saved with these weights"
        )
    decoder = to_decoder(weights, encoder.embedding)
    with atomic(out / "encoder") as scratch:
        save_encoder(scratch, encoder, tokenizer, f"awd_lstm {sizes}, imported from fastai", None, decoder)
    log.info(f"Imported. Use it as pretrained={out}")


def _tokenizer(
    weights: Path, vocab: Path | None, spm: Path | None, rules: Version | None, language: str
) -> FastaiTokenizer:
    tokens = read_vocabulary(vocab) if vocab else None
    if spm or tokens is None or _are_subwords(tokens):
        spm = spm or find_sentencepiece(weights)
        if spm:
            return _sentencepiece_tokenizer(spm, vocab, tokens, rules)
        if tokens:
            raise BranchFitError(f"{vocab} lists SentencePiece's pieces: name their spm.model with --spm")
        raise BranchFitError(f"no vocabulary is beside {weights}: name its .pkl file with --vocab")
    words = FastaiWords(tokens, rules or _version(tokens, vocab), language)
    log.info(f"Vocabulary: {vocab}, {len(tokens):,} words, split by {words.version} rules and spaCy's {language!r}")
    return words


def _are_subwords(tokens: list[str]) -> bool:
    return "▁xxbos" in tokens or sum(token.startswith("▁") for token in tokens) > len(tokens) / 10


def _sentencepiece_tokenizer(
    spm: Path, vocab: Path | None, tokens: list[str] | None, rules: Version | None
) -> FastaiSentencePiece:
    model, processor = spm.read_bytes(), SentencePieceProcessor()
    try:
        processor.load_from_serialized_proto(model)
    except RuntimeError:
        raise BranchFitError(f"{spm} is not a SentencePiece model: give --spm the spm.model file") from None
    vocabulary = processor.id_to_piece(list(range(processor.get_piece_size())))
    version = rules or _version(vocabulary, spm)
    if tokens is None:
        if version == "v2":
            raise BranchFitError(f"fastai 2 numbers the pieces of {spm} anew: name its .pkl list of them with --vocab")
        tokens = vocabulary
    # The list may also hold markers and unknown characters, but none of those opens a word.
    opening_words = {token for token in tokens if token.startswith("▁")}
    if not opening_words or not opening_words <= set(vocabulary):
        raise BranchFitError(f"{vocab} does not list the pieces of {spm}: give --vocab and --spm from the same model")
    log.info(f"Vocabulary: {vocab or spm}, {len(tokens):,} pieces, split by {version} rules and {spm}")
    return FastaiSentencePiece(tokens, version, model)


def _version(vocabulary: list[str], path: Path | None) -> Version:
    if version := version_of(vocabulary):
        return version
    raise BranchFitError(
        f"{path} does not open with fastai's markers, so its text rules are unknown: "
        "if the model was trained with fastai's default rules, give --rules v1 or --rules v2"
    )
