"""The README's fine-tune without a network: SmolLM2-135M's sizes, with random 4-bit weights."""

import json

import numpy as np
from tokenizers import Tokenizer, models, pre_tokenizers

from examples.common import flags, write_json_lines
from models.decoder import Decoder
from tests.gpu.jobs import FILLERS, TOPICS, train

SMOLLM2 = Decoder(layers=30, width=576, inner=1536, heads=9, key_heads=3, tokens=49152)
START, END = "<|im_start|>", "<|im_end|>"
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def write_model(folder, sizes=SMOLLM2):
    """As onnxruntime-genai's builder lays it out. Each word is a token."""
    folder.mkdir()
    sizes.save(folder / "model.onnx")
    words = [START, END, "?", "user", "assistant", *FILLERS, *TOPICS]
    words += [word for topic in TOPICS.values() for word in topic]
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.add_special_tokens([START, END])
    tokenizer.save(str(folder / "tokenizer.json"))
    model = {"type": "llama", "decoder": {"filename": "model.onnx"}, "eos_token_id": 1}
    for name, content in {
        "genai_config.json": {"model": model | {"context_length": sizes.positions}},
        "tokenizer_config.json": {"eos_token": END, "pad_token": END, "chat_template": TEMPLATE},
    }.items():
        (folder / name).write_text(json.dumps(content))
    return folder


def write_chats(path, count):
    """Questions of unequal length, each answered by its topic."""
    rng, chats = np.random.default_rng(count), []
    for topic in np.resize(list(TOPICS), count).tolist():
        words = [*rng.choice(TOPICS[topic], 3), *rng.choice(FILLERS, rng.geometric(0.2))]
        turns = {"user": " ".join(words), "assistant": f"about the {topic}"}
        chats.append({"messages": [{"role": role, "content": x} for role, x in turns.items()]})
    return write_json_lines(path, chats)


def fine_tune(model, chats, out, **options):
    """What the README's command reports."""
    settings = flags(data=chats, lora=8, out=out)
    return train(model, *settings, *flags(**options))
