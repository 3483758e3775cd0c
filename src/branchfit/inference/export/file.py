"""The file: the classifier's graph, with the labels, the tokenizer and what the runtime needs as its metadata."""

import base64
import json
import tempfile
import zlib
from dataclasses import asdict
from pathlib import Path
from typing import Any

import onnx
import torch
from rich.filesize import decimal

from branchfit.console import log
from branchfit.errors import BranchFitError
from branchfit.features.compute import Compute
from branchfit.files import atomic
from branchfit.inference.export.check import largest_difference
from branchfit.inference.export.encoders import OnnxEncoder, OnnxRecurrent, OnnxTransformer
from branchfit.inference.export.graphs import OnnxClassifier, OnnxNgrams, OnnxReader
from branchfit.inference.export.int8 import OnnxInt8Transformer
from branchfit.inference.export.relevance import relevance_graph
from branchfit.inference.export.tracing import classifier_graph, head_graph, ngrams_graph
from branchfit.inference.export.writer import content_key, weight_names
from branchfit.inference.model import Model, only_head
from branchfit.nn.encoders.base import Encoder
from branchfit.nn.encoders.compiled import CompiledEncoder
from branchfit.nn.encoders.hub import HubEncoder
from branchfit.nn.encoders.recurrent import RecurrentEncoder
from branchfit.nn.wordless import has_ngrams
from branchfit.runtime.explanation import score_name
from branchfit.runtime.file import level_file
from branchfit.store.head import SavedHead
from branchfit.tasks import rule_of

# Protobuf's limit is 2 GiB, and the tokenizer and the head need room too.
_MOST_BYTES = 2_000_000_000


def open_to_export(location: str, precision: str) -> Model:
    """In int8 if a transformer predicts in that, since its labels depend on it. Other fast paths keep fp32's."""
    if precision == "auto":
        model = Model(location, Compute.choose("cpu"))
        if model.is_int8_transformer or model.compute.precision == "fp32":
            return model
        del model
    return Model(location, Compute.choose("cpu", "fp32"))


def export_onnx(model: Model, head_name: str | None, out: Path) -> float:
    """Writes the file only if ONNX Runtime agrees with the model. Gives their largest difference."""
    heads = model.load_heads([] if head_name is None else [head_name])
    head = heads[only_head(heads, "--head NAME")]
    content, difference = _exported(model, head)
    with atomic(out) as scratch, scratch.open("wb") as file:
        file.writelines([content, _checksum(content)])
    return difference


def _exported(model: Model, head: SavedHead, host: onnx.ModelProto | None = None) -> tuple[bytes, float]:
    """The file without its checksum, and the largest difference. A level of a taxonomy has the others attached.

    Each of those has that level's graph as its `host`. It does not explain, and lacks the weights that the host has.
    """
    encoder = _encoder_to_trace(model, head)
    graph = classifier_graph(OnnxClassifier(encoder, head))
    reader = head_graph(OnnxReader(head)).SerializeToString()
    files = {"head.onnx": reader}
    settings: dict[str, Any] = {"window": encoder.window, "head": head.level, "corrected": head.description.corrected}
    if head.description.excerpts:
        settings["excerpts"] = asdict(head.description.excerpts)
    longest = encoder.window["length"] if encoder.window else None
    differences = [largest_difference(graph.SerializeToString(), reader, model, head, longest)]
    taxonomy = head.description.taxonomy
    if taxonomy and head.relatives:
        settings["taxonomy"] = taxonomy.model_dump(mode="json")
        for level, relative in head.relatives.items():
            content, difference = _exported(model, relative, host=graph)
            files[level_file(taxonomy.levels.index(level))] = content + _checksum(content)
            differences.append(difference)
    if host is not None:
        settings["borrowed"] = _borrow_weights(graph, host)
    elif model.explains_by_relevance(head):
        settings["relevance"] = _add_relevance(graph, model, head)
        if has_ngrams(head.readout):
            files["ngrams.onnx"] = ngrams_graph(OnnxNgrams(head)).SerializeToString()
    onnx.helper.set_model_props(graph, _metadata(model, head, files, settings))
    return graph.SerializeToString(), max(differences)


def _borrow_weights(graph: onnx.ModelProto, host: onnx.ModelProto) -> dict[str, str]:
    """Removes the weights that the host has too. Gives the host's name for each."""
    present = weight_names(host)
    weights = graph.graph.initializer
    borrowed = {}
    for index in reversed(range(len(weights))):
        if same := present.get(content_key(onnx.numpy_helper.to_array(weights[index]))):
            borrowed[weights[index].name] = same
            del weights[index]
    return borrowed


def _encoder_to_trace(model: Model, head: SavedHead) -> OnnxEncoder:
    if model.is_int8_transformer:
        assert isinstance(model.encoder, CompiledEncoder)
        return OnnxInt8Transformer(model.encoder, head.readout.selection)
    encoder = model.torch_encoder()
    _refuse_if_too_large(encoder, head)
    if isinstance(encoder, RecurrentEncoder):
        return OnnxRecurrent(encoder, head.readout.selection)
    assert isinstance(encoder, HubEncoder)
    return OnnxTransformer(encoder, head.readout.selection)


def _add_relevance(graph: onnx.ModelProto, model: Model, head: SavedHead) -> dict[str, Any] | None:
    """Gives what the runtime must know of it, or None if this architecture's cannot be written."""
    encoder = model.torch_encoder()
    assert isinstance(encoder, HubEncoder)
    try:
        relevance = relevance_graph(encoder, head.readout)
    # Hundreds of architectures can come this far, and the tracer's errors share no class.
    except Exception as error:
        cause = " ".join(f"{type(error).__name__}: {error}".split())[:200]
        log.warning(f"the file will predict but not explain, as this architecture's way back is not known ({cause})")
        return None
    return {
        "shared": relevance.attach_to(graph),
        "ngrams": has_ngrams(head.readout),
        "attention": not head.readout.head_spec.has_linear_terms,
    }


def _refuse_if_too_large(encoder: Encoder, head: SavedHead) -> None:
    size = sum(weight.nbytes for group in encoder.groups_run(head.readout.selection) for weight in group)
    if size > _MOST_BYTES:
        raise BranchFitError(
            f"this encoder's weights take {decimal(size)}, and one ONNX file holds {decimal(_MOST_BYTES)}: "
            "use branchfit serve, or a smaller encoder"
        )


def _metadata(model: Model, head: SavedHead, graphs: dict[str, bytes], settings: dict[str, Any]) -> dict[str, str]:
    task = head.description.task
    description = {
        "task": task.model_dump(mode="json", exclude={"origin"}),
        "fields": head.description.text,
        "tokenizer": model.tokenizer.kind,
    }
    if head.description.labelled_by:
        description["labelled_by"] = head.description.labelled_by
    [prediction] = task.predictions(torch.zeros(1, len(task.labels)))
    note = head.readout.head.explains.replace("logit", score_name(prediction))
    settings = {"format": _format(head), "note": note, "precision": model.compute.precision} | settings
    with tempfile.TemporaryDirectory() as folder:
        model.tokenizer.save(Path(folder))
        files = {path.name: path.read_bytes() for path in sorted(Path(folder).iterdir())} | graphs
    return {name: base64.b64encode(content).decode() for name, content in files.items()} | {
        "branchfit": json.dumps(description),
        "branchfit.runtime": json.dumps(settings),
    }


def _format(head: SavedHead) -> int:
    """A runtime that knows only format 1 would pass over the later rules of deciding, and give other labels."""
    rule = rule_of(head.description.task)
    return 2 if rule.thresholds or rule.alone or head.relatives or head.description.excerpts else 1


def _checksum(content: bytes) -> bytes:
    """One more entry of the metadata, since protobuf reads two messages in a row as one. A CRC costs a start least."""
    entry = onnx.StringStringEntryProto(key="branchfit.crc32", value=f"{zlib.crc32(content):08x}")
    return bytes(onnx.ModelProto(metadata_props=[entry]).SerializeToString())
