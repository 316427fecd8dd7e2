"""Tiny models that carry settings, as folders and as exports."""

import json
from pathlib import Path

import numpy as np
import onnx
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from tests.graphs import normal, parse

WORDS = "[PAD] [UNK] [CLS] ada love ##lace met bob in new york , .".split()
TOKENS = "int64[N, T] input_ids, int64[N, T] attention_mask"


def put(path, value):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(json.dumps(value))


def lines(records, path="data.jsonl"):
    Path(path).write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def text_folder(model, classes=(), side="right", **config):
    tokenizer = Tokenizer(models.WordPiece({x: n for n, x in enumerate(WORDS)}, unk_token="[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.TemplateProcessing(
        "[CLS] $A", "[CLS] $A $B:1", [("[CLS]", 2)]
    )
    put("m/config.json", {"id2label": dict(enumerate(classes)), "pad_token_id": 0, **config})
    put("m/tokenizer_config.json", {"pad_token": "[PAD]", "padding_side": side})
    tokenizer.save("m/tokenizer.json")
    onnx.save(model, "m/model.onnx")
    return "m"


def per_token(table, name="logits"):
    """Each token's output is its row of `table`."""
    source = f"g ({TOKENS}) => (float[N, T, {table.shape[1]}] {name})"
    return parse(f"{source} {{ {name} = Gather(table, input_ids) }}", table=table.astype("f"))


def per_text(table):
    """A text's output is the sum of its tokens' rows."""
    return parse(
        f"""g ({TOKENS}) => (float[N, {table.shape[1]}] logits) {{
            rows = Gather(table, input_ids)
            mask = Cast<to=1>(attention_mask)
            logits = Einsum<equation="ntc,nt->nc">(rows, mask)
        }}""",
        table=table.astype("f"),
    )


def rows_of(table, tokens):
    return table[[WORDS.index(token) for token in ["[CLS]", *tokens.split()]]]


def linear(width, last="Identity", name="logits", rows="N"):
    """The model, and its scores before the last operator as a function."""
    w = normal(4, width, seed=3)
    source = f"g (float[{rows}, 4] x) => (float[{rows}, {width}] {name})"
    return parse(f"{source} {{ z = MatMul(x, w) {name} = {last}(z) }}", w=w), lambda x: x @ w


def softmax(z):
    return np.exp(z) / np.exp(z).sum(-1, keepdims=True)


def sigmoid(z):
    return 1 / (1 + np.exp(-z))
