"""Tiny random models and texts, saved as the hub has them."""

import contextlib
import functools
import re
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa

from fedkin.core.seeding import seeded
from fedkin.hub.libraries import require

WORDS = ["Apple", "apple", "Pear", "plum", "red", "Green", "blue", "old", "New", "and", "the", "of", ".", "!"]
SMALL = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
LIVELY = {"initializer_range": 0.3}
_HOME = tempfile.TemporaryDirectory()


def _tokenizer(words, wrapped):
    tokenizers, special = require("tokenizers"), ["[PAD]", "[UNK]", "[CLS]", "[SEP]"]
    vocabulary = {word: number for number, word in enumerate([*special, *words])}
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "[UNK]"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    if wrapped:
        template = {"single": "[CLS] $A [SEP]", "special_tokens": [("[CLS]", 2), ("[SEP]", 3)]}
        inner.post_processor = tokenizers.processors.TemplateProcessing(**template)
    names = {"pad_token": "[PAD]"} if wrapped else {"eos_token": "[SEP]"}
    return require("transformers").PreTrainedTokenizerFast(tokenizer_object=inner, unk_token="[UNK]", **names)


@functools.cache
def saved(kind):
    """`hf:FOLDER`."""
    t, folder, size = require("transformers"), Path(_HOME.name, kind), {"vocab_size": len(WORDS) + 4, **LIVELY}
    t.logging.disable_progress_bar()
    with seeded(kind):
        if kind == "bert":
            parts = t.BertModel(t.BertConfig(**SMALL, **size)), _tokenizer(WORDS, True)
        elif kind == "distilbert":
            config = t.DistilBertConfig(dim=16, n_layers=1, n_heads=2, hidden_dim=32, **size)
            parts = t.DistilBertModel(config), _tokenizer(WORDS[::-1], True)
        elif kind == "gpt2":
            config = t.GPT2Config(n_embd=16, n_layer=1, n_head=2, n_positions=32, eos_token_id=3, **size)
            parts = t.GPT2LMHeadModel(config), _tokenizer(WORDS, False)
        elif kind == "vit":
            config = t.ViTConfig(
                image_size=8, patch_size=4, **SMALL | {"hidden_size": 32, "num_hidden_layers": 1}, **LIVELY
            )
            parts = t.ViTModel(config), t.BitImageProcessor(size={"shortest_edge": 10}, crop_size=8)
        else:
            timm = require("timm")
            timm.models.save_for_hf(timm.create_model("test_resnet"), folder, safe_serialization=True)
            parts = ()
    for part in parts:
        part.save_pretrained(folder)
    return f"hf:{folder}"


def texts(rows=120):
    """The label is the case of a text's first word."""
    random = np.random.default_rng(0)
    labels = random.integers(0, 2, rows)
    said = [" ".join([WORDS[label], *random.choice(WORDS[2:], random.integers(1, 12))]) for label in labels]
    return pa.table(
        {"text": said, "y": np.array(["upper", "lower"])[labels], "site": np.array(list("abc"))[np.arange(rows) % 3]}
    )


def recipe(export):
    return re.search(r"```python\n(.*?)```", Path(export, "README.md").read_text(), re.DOTALL)[1]


def by_recipe(export):
    """The model of peft and its tokenizer or processor, as the lines in an export's README load them."""
    code, names = recipe(export), {}
    with contextlib.chdir(export):
        exec(code, names)
    return names["model"], names.get("tokenizer") or names["processor"]
