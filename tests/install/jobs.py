"""One real job for each extra, and the README's. scripts/test-install runs each with only what it
should need installed, in a folder with `model.onnx` and `data.npz`:

    python -m tests.install.jobs NAME
"""

import ctypes
import json
import os
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import onnx

from models import mlp
from tests.graphs import normal, parse

ROOT = Path(__file__).parents[2]
ARRAYS = "model.onnx --data data.npz"


def ortgrad(command, launcher=(), **variables):
    words = [sys.executable, *launcher, "-m", "ortgrad", *command.split(), "--json"]
    return json.loads(subprocess.check_output(words, env=os.environ | variables))


def learn(arguments, validation=0.25, **options):
    """Chance is a half at best."""
    command = f"train {arguments} --lr 0.05 --epochs 8 --validation {validation} -o trained.onnx"
    result = ortgrad(command, **options)
    assert result["validation_accuracy"] > 0.8, result
    return result


def write_lines(path, records):
    Path(path).write_text("".join(f"{json.dumps(record)}\n" for record in records))


def tables():
    import pyarrow.csv
    import pyarrow.parquet

    data = np.load("data.npz")
    table = pyarrow.table({f"x{i}": x for i, x in enumerate(data["x"].T)} | {"y": data["target"]})
    pyarrow.csv.write_csv(table, "data.csv")
    pyarrow.parquet.write_table(table, "data.parquet")
    for name in "data.csv", "data.parquet":
        learn(f"model.onnx --data {name} --target y")


def images():
    from PIL import Image

    for colour in "red", "blue":
        Path("photos", colour).mkdir(parents=True)
        for side in range(8, 24):
            Image.new("RGB", (side, side), colour).save(f"photos/{colour}/{side}.jpg")
    text = "g (float[N,3,4,4] x) => (float[N,2] logits) { f = Flatten(x) logits = MatMul(f, w) }"
    onnx.save(parse(text, w=normal(48, 2) / 10), "images.onnx")
    learn("images.onnx --data photos --image-mean 0.5 --image-std 0.5")


def audio():
    import soundfile

    levels = np.linspace(-0.5, 0.5, 32)
    for index, level in enumerate(levels):
        soundfile.write(f"{index}.flac", np.full(16, np.sign(level) / 4 + level), 16000)
    clips = [{"audio": f"{i}.flac", "label": int(x > 0)} for i, x in enumerate(levels)]
    write_lines("clips.jsonl", clips)
    text = "g (float[N,16] input_values) => (float[N,2] logits) {logits = MatMul(input_values, w)}"
    onnx.save(parse(text, w=normal(16, 2) / 10), "audio.onnx")
    Path("preprocessor_config.json").write_text('{"sampling_rate": 16000, "do_normalize": false}')
    learn("audio.onnx --data clips.jsonl --preprocessor .")


def text():
    from tests.data.text.common import chat, save_folder

    text = "g (int64[N,T] input_ids) => (float[N,T,320] logits) { logits = Gather(w, input_ids) }"
    onnx.save(parse(text, w=normal(320, 320) / 10), save_folder(Path("bigram")) / "model.onnx")
    write_lines("chat.jsonl", [{"messages": chat(f"Is it {n}?", "Yes")} for n in range(32)])
    result = ortgrad("train bigram --data chat.jsonl --loss causal_lm --lr 1 --epochs 8 -o tuned")
    assert result["loss"] < 0.1, result


def privacy():
    np.savez("public.npz", **mlp.data(seed=1))
    result = learn(f"{ARRAYS} --epsilon 8 --privacy-option insecure_seed=0", "public.npz")
    assert 7.5 < result["epsilon"] <= 8


def compiler():
    alone = {"PATH": str(Path(sys.executable).parent), "CC": "", "ORTGRAD_CACHE": "zig-kernels"}
    assert "ziglang" in ortgrad("doctor", **alone)["kernels"]
    learn(f"{ARRAYS} --kernels native", **alone)


def cuda():
    """There is no card to train on, so the frontend only has to load, over any library."""
    from ortgrad.compiler.kernels import cudnn_frontend, nvidia

    with mock.patch.object(nvidia, "load_library", lambda _: ctypes.CDLL(None)):
        assert cudnn_frontend.frontend().pygraph.sdpa_backward


def plot():
    learn(f"{ARRAYS} --plot loss.png")
    assert Path("loss.png").read_bytes().startswith(b"\x89PNG")


def tensorboard():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    steps = learn(f"{ARRAYS} --tensorboard board")["steps"]
    events = EventAccumulator("board").Reload()
    assert max(x.step for tag in events.Tags()["tensors"] for x in events.Tensors(tag)) == steps


def torch():
    import torch

    from ortgrad.torch import OnnxModule

    module, data = OnnxModule("model.onnx", device="cpu"), np.load("data.npz")
    x, target = torch.from_numpy(data["x"]), torch.from_numpy(data["target"])
    adam = torch.optim.Adam(module.parameters(), 0.05)
    for _ in range(20):
        adam.zero_grad()
        torch.nn.functional.cross_entropy(module(x), target).backward()
        adam.step()
    assert (module(x).argmax(1) == target).float().mean() > 0.9


def distributed():
    torchrun = "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"
    shared, alone = learn(ARRAYS, launcher=torchrun), learn(ARRAYS)
    np.testing.assert_allclose(shared["validation_loss"], alone["validation_loss"], rtol=1e-2)


def readme():
    """Its own lines, but for the installation and with a tiny model in the place of SmolLM2."""
    import transformers

    from tests.data.text.common import chat, save_folder

    source, sizes = (
        save_folder(Path("tiny"), "llama"),
        {"hidden_size": 128, "intermediate_size": 128},
    )
    layers = {"num_hidden_layers": 1, "num_attention_heads": 2, "max_position_embeddings": 128}
    settings = {"tokenizer_class": "GPT2Tokenizer", "bos_token": "<s>", "eos_token": "<|eot|>"}
    (source / "tokenizer_config.json").write_text(json.dumps(settings))
    # A random model cannot tell that this tokenizer's two forms of "\n\n" mean the same.
    template = source / "chat_template.jinja"
    template.write_text(template.read_text().replace(r"\n\n", r"\n"))
    config = transformers.LlamaConfig(vocab_size=320, eos_token_id=4, **sizes, **layers)
    transformers.set_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(source)
    write_lines("chat.jsonl", [{"messages": chat(f"Is {n} a dog?", "a cat")} for n in range(400)])
    write_lines("held-out.jsonl", [{"messages": chat("Is it a dog?", "a cat")}])

    page = (ROOT / "README.md").read_text(encoding="utf-8")
    commands, program = (re.search(rf"```{kind}\n(.*?)```", page, re.S)[1] for kind in ("sh", "py"))
    commands = re.sub(r"-m \w+/SmolLM2\S+", "-i tiny", re.sub(r"pip install.*", "", commands))
    native = os.environ | {"ORTGRAD_KERNELS": "native"}
    printed = subprocess.check_output(["sh", "-euc", commands], env=native, text=True)
    assert re.search(r"exact_match +1\n\s*a cat\s*$", printed), printed
    answer = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert answer.strip() == "a cat", answer


if __name__ == "__main__":
    globals()[sys.argv[1]]()
