"""Runs on exports that have lost something, which release 48cdf1c trained as the files had them.

To pin a release, as for `runs.py`:

    PYTHONPATH=CHECKOUT python tests/released/unrepaired.py tests/released/COMMIT/unrepaired
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from safetensors.numpy import load_file, save_file

import ortgrad
from ortgrad import optim, testing

# Each part turns "a" into "b", and has its own weights.
PARTS = {
    "tied": "t = MatMul(a, copy) b = Gemm(t, back)",
    "merged": """[Identity_0] "n2.weight" = Identity("n1.weight")
        first = LayerNormalization(a, "n1.weight") bent = Tanh(first)
        b = LayerNormalization(bent, "n2.weight")""",
    "recorded": "[norm] b = BatchNormalization(a, scale, shift, mean, variance)",
    "detach": "[detach] d = Identity(a) bend = Sin(d) b = Mul(a, bend)",
    "rotary": """long = Constant<value=bool {1}>()
        cos, sin = If(long) <
            then_branch = g1 () => (float[2, 2] c1, float[2, 2] s1) {
                c1 = Identity(cos_long) s1 = Identity(sin_long) },
            else_branch = g2 () => (float[2, 2] c2, float[2, 2] s2) {
                c2 = Identity(sin_long) s2 = Identity(cos_long) }>
        rows = Constant<value_ints=[-1, 2, 4]>() flat = Constant<value_ints=[-1, 4]>()
        start = Constant<value_ints=[0]>() pairs = Reshape(a, rows)
        turned = com.microsoft.RotaryEmbedding(pairs, start, cos, sin) b = Reshape(turned, flat)""",
}
MODELS = {name: [name] for name in PARTS} | {"all": list(PARTS)}
SHAPES = {"table": (5, 4), "back": (5, 4), "w": (4, 3), "cos_long": (2, 2), "sin_long": (2, 2)}
SHAPES |= dict.fromkeys(["scale", "shift", "mean", "variance"], (4,))
CALLS = {
    "norm": "_native_batch_norm_legit_functional.default](args = (%a, %w, %b, %m, %v, True, 0.1)",
    "detach": "detach.default](args = (%a,)",
}
DATA = {"ids": np.arange(8) * 3 % 5, "target": np.arange(8) % 3}
OPTIMIZER = optim.SGD(0.3)
LORA = {"lora": ortgrad.LoRA(1, targets="w"), "train": ["n1.weight", "table"]}


def model(name):
    body = "h0 = Gather(table, ids)"
    for i, part in enumerate(MODELS[name]):
        body += " " + PARTS[part].replace("(a", f"(h{i}").replace(" b = ", f" h{i + 1} = ")
    made = onnx.parser.parse_model(
        f"""<ir_version: 10, opset_import: ["" : 21, "com.microsoft" : 1]>
        g (int64[N] ids) => (float[N, 3] logits) {{ {body} logits = MatMul(h{i + 1}, w) }}"""
    )
    weights = {
        name: np.cos(salt + np.arange(np.prod(shape)) ** 2).reshape(shape)
        + 2 * (name == "variance")
        for salt, (name, shape) in enumerate(SHAPES.items())
    }
    weights |= {"copy": weights["table"].T, "n1.weight": np.ones(4)}
    for key in (key for key in weights if key in body or key == "w"):
        rounded = weights[key].round(3).astype(np.float32)
        made.graph.initializer.append(onnx.numpy_helper.from_array(rounded, key))
    for node in (node for node in made.graph.node if node.name in CALLS):
        call = f"call_function[target=torch.ops.aten.{CALLS[node.name]}, kwargs = {{}})"
        node.metadata_props.add(key="pkg.torch.onnx.fx_node", value=call)
    return made


def trainer(name, **options):
    return ortgrad.Trainer(model(name), optimizer=OPTIMIZER, device="cpu", threads=1, **options)


def logits_after(made, steps):
    for _ in range(steps):
        made.step(DATA)
    return made.predict({"ids": DATA["ids"]})["logits"]


def looped(folder, path):
    """Two steps of a converted step, whose state is saved without its metadata."""
    session = onnxruntime.InferenceSession(folder / "step.onnx", None, ["CPUExecutionProvider"])
    state = load_file(folder / "state.safetensors")
    for _ in range(2):
        following = session.run([f"{name}.next" for name in state], DATA | state)
        state = dict(zip(state, following, strict=True))
    save_file(state, path)


def write(folder, scratch):
    """`logits.safetensors` has the release's own results, after two steps and after four."""
    logits = {}
    runs = {name: trainer(name) for name in MODELS}
    runs["with_options"] = trainer("all", tie=True, untie=True)
    runs["adapter"] = trainer("all", **LORA)
    runs["frozen_head"] = trainer("detach", head=ortgrad.Head(3), train="table")
    for name, made in runs.items():
        logits[f"{name}.2"] = logits_after(made, 2)
        save = made.export_adapter if name == "adapter" else made.save_checkpoint
        save(folder / f"{name}.safetensors")
        logits[f"{name}.4"] = logits_after(made, 2)
    save_file(logits, folder / "logits.safetensors")
    ortgrad.convert(model("all"), scratch, optimizer=OPTIMIZER)
    (folder / "first_state.safetensors").write_bytes((scratch / "state.safetensors").read_bytes())
    looped(scratch, folder / "state.safetensors")
    inputs = {"ids": DATA["ids"]}
    testing.record(model("all"), folder / "baseline.safetensors", inputs, loss="cross_entropy")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        write(Path(sys.argv[1]), Path(temporary))
