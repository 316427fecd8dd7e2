"""Tiny models, tokenizers and folders."""

import json

import numpy as np
import onnx
from onnx import numpy_helper
from tokenizers import Tokenizer, models, pre_tokenizers

from ortgrad.settings import Files, read_settings
from ortgrad.settings.record import Outputs

WORDS = ["!", "?", "a", "b", "c", "<pad>", "<end>", "<stop>"]
TEMPLATE = "{% for m in messages %}{{ m.role }} {{ m.content }} <stop> {% endfor %}"
CLASSIFIER = {"model_type": "bert", "architectures": ["BertForSequenceClassification"]}


def put(folder, contents):
    for name, value in contents.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        text = value if isinstance(value, str | bytes) else json.dumps(value)
        (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return folder


def get(path):
    return json.loads(path.read_bytes())


def read(folder):
    return read_settings(Files.read(folder), {}, Outputs())


def word_level(words=WORDS):
    made = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, "?"))
    made.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    made.add_special_tokens([word for word in words if word.startswith("<")])
    return made


def tokenizer_files(words=WORDS, **config):
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<end>", **config}
    return {"tokenizer.json": word_level(words).to_str(), "tokenizer_config.json": config}


def sentence_files(pooling, *more):
    kinds = "Transformer", "Pooling", *more
    modules = [
        {"path": f"{n}_{kind}" if n else "", "type": f"sentence_transformers.models.{kind}"}
        for n, kind in enumerate(kinds)
    ]
    return {"modules.json": modules, "1_Pooling/config.json": pooling}


def classifier(classes=2):
    model = onnx.parser.parse_model(f"""<ir_version: 9, opset_import: ["": 17]>
    g (int64[n, t] input_ids) => (float[n, {classes}] logits) {{
        x = Gather(embedding, input_ids)
        h = ReduceMean<axes = [1], keepdims = 0>(x)
        logits = MatMul(h, w)
    }}""")
    rng = np.random.default_rng(0)
    for name, shape in {"embedding": (16, 4), "w": (4, classes)}.items():
        array = rng.normal(size=shape).astype("f")
        model.graph.initializer.append(numpy_helper.from_array(array, name))
    return model.SerializeToString()
