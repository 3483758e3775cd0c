"""A tiny encoder of every kind. The transformers have random weights, and are saved as the hub would hold them."""

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from branchfit.core.planning.starting_point import find_pretrained
from branchfit.settings.compose import compose_settings
from support.runs import SHORT_LM, TINY_ENCODER, overrides, sample_rows, train

WINDOW, DEPTH, WIDTH = 40, 4, 16
_SIZES = {"hidden_size": WIDTH, "num_hidden_layers": DEPTH, "num_attention_heads": 2, "intermediate_size": 24}
# Large enough for a token's context to show in its state.
_SIZES["initializer_range"] = 0.2


def _tokenizer(backend, alphabet, markers):
    trainer = trainers.BpeTrainer(
        vocab_size=400,
        special_tokens=list(dict.fromkeys(markers.values())),
        initial_alphabet=alphabet,
        show_progress=False,
    )
    backend.train_from_iterator([text for text, _ in sample_rows()], trainer)
    if "cls_token" in markers:
        ends = [(markers[name], backend.token_to_id(markers[name])) for name in ("sep_token", "cls_token")]
        backend.post_processor = processors.BertProcessing(*ends)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **markers)


def word_tokenizer():
    backend = Tokenizer(models.BPE(unk_token="[UNK]"))
    backend.normalizer, backend.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
    names = ("cls", "pad", "sep", "unk", "mask")
    return _tokenizer(backend, list("[]:"), {f"{name}_token": f"[{name.upper()}]" for name in names})


def byte_tokenizer():
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return _tokenizer(backend, pre_tokenizers.ByteLevel.alphabet(), {"bos_token": "<|end|>", "eos_token": "<|end|>"})


_PLAIN_IDS = {f"{name}_token_id": place for name, place in {"cls": 0, "bos": 0, "pad": 1, "sep": 2, "eos": 2}.items()}
_MODELS = {
    "masked": ("RobertaForMaskedLM", word_tokenizer, {"max_position_embeddings": WINDOW + 2, "pad_token_id": 1}),
    "headless": ("BertModel", word_tokenizer, {"max_position_embeddings": WINDOW, "pad_token_id": 1}),
    "causal": ("LlamaForCausalLM", byte_tokenizer, {"max_position_embeddings": WINDOW, "tie_word_embeddings": True}),
    "mpnet": ("MPNetForMaskedLM", word_tokenizer, {"max_position_embeddings": WINDOW + 2}),
    "modernbert": (
        "ModernBertForMaskedLM",
        word_tokenizer,
        {**_PLAIN_IDS, "max_position_embeddings": WINDOW, "local_attention": 8},
    ),
    "grouped": ("LlamaForCausalLM", byte_tokenizer, {"max_position_embeddings": WINDOW, "num_key_value_heads": 1}),
    "gpt2": ("GPT2LMHeadModel", byte_tokenizer, {"n_positions": WINDOW, "bos_token_id": 0, "eos_token_id": 0}),
}


def hub_folder(tmp_path_factory, name):
    """Built once for all tests."""
    folder = tmp_path_factory.getbasetemp() / "hub" / name
    if not folder.exists():
        architecture, make_tokenizer, settings = _MODELS[name]
        tokenizer, model = make_tokenizer(), getattr(transformers, architecture)
        torch.manual_seed(0)
        model(model.config_class(vocab_size=len(tokenizer), **_SIZES, **settings)).save_pretrained(folder)
        tokenizer.save_pretrained(folder)
    return folder


def _run(tmp_path_factory, name, *arguments):
    folder = tmp_path_factory.getbasetemp() / "encoders" / name
    return folder if (folder / "metrics.json").exists() else train(folder, *arguments, "trainer.max_steps=2")


def pretrained(tmp_path_factory, name):
    """What `pretrained=` takes for this encoder."""
    if name in _MODELS:
        return f"hf:{hub_folder(tmp_path_factory, name)}"
    if name == "pair":
        return f"[{pretrained(tmp_path_factory, 'forward')},{pretrained(tmp_path_factory, 'backward')}]"
    if name == "bilstm":
        sizes = ["encoder.embedding=12", "encoder.hidden=10", "encoder.layers=3", "tokenizer.vocab_size=500"]
        return _run(
            tmp_path_factory, name, "encoder=bilstm", *sizes, "data.folds=null", "data.sample=20", "data.test_sample=4"
        )
    return _run(tmp_path_factory, name, "stage=pretrain", *TINY_ENCODER, *SHORT_LM, f"direction={name}")


def saved(location, *arguments):
    return find_pretrained(compose_settings(overrides(f"pretrained={location}", *arguments)))
