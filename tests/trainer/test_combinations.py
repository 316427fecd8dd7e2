"""Options that each have tests of their own must also hold together."""

from contextlib import nullcontext

import numpy as np
import pytest
import safetensors.numpy

import ortgrad
from ortgrad import Head, LoRA, optim
from ortgrad.callbacks import Callback
from tests.trainer.common import (
    DATA,
    assert_same,
    checkpoint_bytes,
    plain_session,
    rows,
    stateful,
    stored,
    trainer,
)

EDITS = {"head": Head(10), "lora": LoRA(2, alpha=4)}


def fixed_and_stateful():
    model = stateful()
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.shape.dim[0].dim_value = 12
    return model


@pytest.mark.slow
def test_a_run_with_every_option_resumes_bit_for_bit(tmp_path):
    class Stop(Callback):
        def on_step(self, trainer, report):
            return report.batches == 7

    def run(name, seed, *callbacks):
        options = {"precision": "fp16", "accumulate": 2, "recompute": "*", **EDITS}
        made = trainer(fixed_and_stateful(), random_seed=seed, **options)
        made.fit(DATA, 3, callbacks=callbacks, checkpoint=tmp_path / name, resume=True)
        assert made.steps
        return checkpoint_bytes(made, tmp_path)

    run("broken", 3, Stop())
    assert run("broken", 0) == run("whole", 3)


@pytest.mark.slow
@pytest.mark.parametrize("recompute", ["auto", "*"])
def test_recomputing_moves_running_statistics_once(recompute, tmp_path):
    for name, option in (("kept", None), ("remade", recompute)):
        made = trainer(stateful(), optimizer=optim.SGD(0.1), recompute=option)
        made.gradients(DATA)
        made.step(DATA)
        made.export(tmp_path / name)
    assert_same(stored(tmp_path / "remade"), stored(tmp_path / "kept"), 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_converted_step_with_edits_exports_what_the_trainer_does(precision, tmp_path):
    model, optimizer = stateful(), optim.SGD(0.1, momentum=0.9)
    options = {"precision": precision, "random_seed": 5, **EDITS}
    files = ortgrad.convert(model, tmp_path, optimizer=optimizer, **options)
    made = trainer(model, optimizer=optimizer, **options)
    session, state = plain_session(files.step), safetensors.numpy.load_file(files.state)
    names = files.names["state"]
    broken = {**rows(DATA, 0, 8), "x": np.full((8, 64), np.nan, np.float32)}
    for batch in (rows(DATA, 0, 16), broken, rows(DATA, 16, 40), DATA):
        state = dict(zip(names, session.run(list(names.values()), batch | state), strict=True))
        with pytest.warns(RuntimeWarning) if batch is broken else nullcontext():
            made.step(batch)
    safetensors.numpy.save_file(state, tmp_path / "trained")
    ortgrad.export_state(model, tmp_path / "trained", tmp_path / "out.onnx", **EDITS)

    inputs = {"x": DATA["x"]}
    [logits] = plain_session(tmp_path / "out.onnx").run(None, inputs)
    np.testing.assert_allclose(logits, made.predict(inputs)["logits"], atol=1e-5, equal_nan=False)
