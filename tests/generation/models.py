"""A model whose next token depends only on its last, so that its text can be read off a table."""

from itertools import pairwise

import numpy as np
import onnx
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.graphs import parse
from tests.serving.models import TOKENS, put

SPECIAL = ["<pad>", "<eos>", "<turn>", "<bot>"]
PAD, EOS, TURN, BOT = range(4)
TEMPLATE = (
    "{% for m in messages %}{% if m.role == 'assistant' %}<bot>{% endif %}{{ m.content }}<turn>"
    "{% endfor %}{% if add_generation_prompt %}<bot>{% endif %}"
)


def _tokenizer():
    pieces = [*SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    made = Tokenizer(models.BPE({piece: n for n, piece in enumerate(pieces)}, []))
    made.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    made.decoder = decoders.ByteLevel()
    made.add_special_tokens(SPECIAL)
    return made


TOKENIZER = _tokenizer()
SIZE = TOKENIZER.get_vocab_size()


def ids(text):
    return TOKENIZER.encode(text).ids


def chains(*texts):
    """Logits by which each token of a text follows the one before it, and the end any other."""
    table = np.zeros((SIZE, SIZE), "f")
    table[:, EOS] = 1
    for text in texts:
        for token, following in pairwise(ids(text)):
            table[token, following] = 5
    return table


def folder(table, inputs=TOKENS, **generation_config):
    put("m/config.json", {"architectures": ["TableForCausalLM"], "max_position_embeddings": 40})
    put("m/generation_config.json", {"eos_token_id": EOS, **generation_config})
    tokens = {"eos_token": "<eos>", "pad_token": "<pad>"}
    put("m/tokenizer_config.json", {**tokens, "chat_template": TEMPLATE})
    TOKENIZER.save("m/tokenizer.json")
    body = "rows = Gather(table, input_ids) logits = MatMul(rows, head)"
    source = f"g ({inputs}) => (float[N, T, {SIZE}] logits) {{ {body} }}"
    onnx.save(parse(source, table=table, head=np.eye(SIZE, dtype="f")), "m/model.onnx")
    return "m"


def chat(*turns):
    return [{"role": ("user", "assistant")[n % 2], "content": x} for n, x in enumerate(turns)]
