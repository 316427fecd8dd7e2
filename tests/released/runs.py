"""Short runs whose files a release writes, so that every later one can be shown to read them.

It uses public names only. To pin a release, put its checkout first on the path:

    PYTHONPATH=CHECKOUT python tests/released/runs.py tests/released/COMMIT
"""

import sys
from pathlib import Path

import numpy as np
import onnx

import ortgrad
from ortgrad import optim, testing

MODEL = """<ir_version: 10, opset_import: ["" : 21]>
g (int64[N, 2] ids, float[N, 3] x) => (float[N, 2] logits) {
    rows = Gather(table, ids)
    flat = Flatten(rows)
    mixed = MatMul(x, w1)
    h = Add(flat, mixed)
    n, m, v = BatchNormalization<training_mode=1>(h, scale, shift, mean, variance)
    ratio = Constant<value_float=0.25>()
    on = Constant<value=bool {1}>()
    kept = Dropout(n, ratio, on)
    hidden = Tanh(kept)
    logits = Gemm<transB=1>(hidden, w2, b2)
}"""
SHAPES = {"table": (5, 2), "w1": (3, 4), "w2": (2, 4), "b2": (2,)}
SHAPES |= dict.fromkeys(["scale", "shift", "mean", "variance"], (4,))

OPTIMIZERS = {
    "sgd": optim.SGD(0.1, momentum=0.9, groups={"b2": optim.Adam(0.01)}),
    "adam": optim.Adam(0.01, amsgrad=True),
    "adamw": optim.AdamW(0.01, schedule=optim.Schedule("cosine", 1, 6), clip_norm=0.5),
    "sparse_adam": optim.SparseAdam(0.01),
    "rmsprop": optim.RMSprop(momentum=0.5, centered=True),
    "adagrad": optim.Adagrad(lr_decay=0.1),
    "lion": optim.Lion(0.01),
}
ADAPTER = {"lora": ortgrad.LoRA(2, 4), "head": ortgrad.Head(3)}
DORA = {"lora": ortgrad.LoRA(2, 4, dora=True)}
FIT = {"epochs": 3, "batch_size": 4, "validation": 0.25, "keep_best": True}

_row = np.arange(16)
DATA = {
    "ids": np.stack([_row % 5, _row * 3 % 4], axis=1).astype(np.int64),
    "x": np.sin(np.arange(48, dtype=np.float32)).reshape(16, 3),
    "target": (_row % 3 % 2).astype(np.int64),
}


def model(text=MODEL, shapes=SHAPES):
    made = onnx.parser.parse_model(text)
    for salt, (name, shape) in enumerate(shapes.items()):
        values = np.cos(salt + np.arange(np.prod(shape))) / 2 + (name in ("scale", "variance"))
        array = values.reshape(shape).astype(np.float32)
        made.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return made


def repeatable():
    return model(MODEL.replace("bool {1}", "bool {0}"))


def trainer(optimizer="adamw", **options):
    return ortgrad.Trainer(model(), optimizer=optimizer, device="cpu", threads=1, **options)


def frozen_norm(**options):
    """Release 6846fe9 took the scale and the shift of this frozen BatchNorm for parameters."""
    text = """<ir_version: 10, opset_import: ["" : 21]>
    g (int64[N, 2] ids, float[N, 3] x) => (float[N, 2] logits) {
        h = MatMul(x, w)
        eps = Constant<value_float=1.0>()
        variance = Add("bn.running_var", eps)
        deviation = Sqrt(variance)
        normalized = Div(h, deviation)
        scaled = Mul(normalized, "bn.weight")
        logits = Add(scaled, "bn.bias")
    }"""
    shapes = {"w": (3, 2), **dict.fromkeys(["bn.weight", "bn.bias", "bn.running_var"], (2,))}
    return ortgrad.Trainer(model(text, shapes), device="cpu", threads=1, **options)


def private():
    privacy = optim.Privacy(1.0, batch_size=16, insecure_seed=3)
    return trainer(optim.SGD(0.1, privacy=privacy), batch_norm="frozen")


def stepped(made, count):
    for _ in range(count):
        made.step(DATA)
    return made


def long_run():
    """It has every kind of state: moments, a loss scale, pending gradients and a best epoch."""
    optimizer = optim.AdamW(0.01, schedule=optim.Schedule("linear"))
    return trainer(optimizer, accumulate=2, precision="fp16", freeze="shift", random_seed=7)


class CutShort(ortgrad.callbacks.Callback):
    def on_step(self, trainer, report):
        return report.batches == 4


def write(folder):
    for name, optimizer in OPTIMIZERS.items():
        stepped(trainer(optimizer), 2).save_checkpoint(folder / f"{name}.safetensors")
    everything = frozen_norm(train=["w", "bn.weight", "bn.bias"])
    stepped(everything, 2).save_checkpoint(folder / "frozen_norm.safetensors")
    checkpoint = folder / "cut_short.safetensors"
    long_run().fit(DATA, **FIT, checkpoint=checkpoint, callbacks=[CutShort()])
    stepped(trainer(**ADAPTER), 2).export_adapter(folder / "adapter.safetensors")
    ortgrad.convert(model(), folder / "step", optimizer=OPTIMIZERS["adamw"])
    stepped(trainer(ema=0.5), 2).save_checkpoint(folder / "ema.safetensors")
    stepped(private(), 2).save_checkpoint(folder / "private.safetensors")
    stepped(trainer(**DORA), 2).export_adapter(folder / "dora.safetensors")
    testing.record(repeatable(), folder / "baseline.safetensors", loss="cross_entropy")


if __name__ == "__main__":
    write(Path(sys.argv[1]))
