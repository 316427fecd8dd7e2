import json

import numpy as np
import onnx
import pytest
from safetensors.numpy import load_file, save_file

import ortgrad
from models import mlp
from ortgrad import OrtgradError, optim
from tests.trainer.common import (
    DATA,
    assert_same,
    embedding,
    plain_session,
    rows,
    stateful,
    stored,
    token_batch,
    trainer,
)

BATCHES = [rows(DATA, start, 2 * start + 2) for start in range(1, 7)]
ELABORATE = optim.AdamW(
    0.05, schedule=optim.Schedule("cosine", 2, 8), clip_norm=0.5, groups={"bias": optim.Lion(0.01)}
)


def looped(folder, batches):
    """All that a user of the converted step has to write."""
    session, state = plain_session(folder / "step.onnx"), load_file(folder / "state.safetensors")
    losses = []
    for batch in batches:
        loss, *values = session.run(["loss", *(f"{name}.next" for name in state)], batch | state)
        losses.append(loss)
        state = dict(zip(state, values, strict=True))
    return losses, state


@pytest.mark.parametrize(
    ("model", "loss", "optimizer", "batches"),
    [
        (stateful, "cross_entropy", ELABORATE, BATCHES),
        (mlp.build, "cross_entropy", optim.SGD(0.1, 0.9, 0.1), BATCHES),
        (stateful, "cross_entropy", optim.Adafactor(0.1, clip_norm=0.5), BATCHES),
        (embedding, "mse", optim.SparseAdam(0.1), [token_batch(seed) for seed in range(4)]),
    ],
)
def test_a_bare_session_trains_as_the_trainer_does(model, loss, optimizer, batches, tmp_path):
    written = ortgrad.convert(model(), tmp_path, loss, optimizer, random_seed=3)
    made = trainer(model(), loss, optimizer, random_seed=3)
    losses, state = looped(tmp_path, batches)
    assert losses == pytest.approx([made.step(batch) for batch in batches], rel=1e-5)
    assert state["step"] == len(batches)

    for path in (written.step, written.evaluation):
        onnx.checker.check_model(path, full_check=True)
        assert {opset.domain for opset in onnx.load(path).opset_import} == {""}
    step = onnx.load(written.step)
    names = json.loads(step.metadata_props[0].value)
    assert {x.name for x in step.graph.input} == {*batches[0], *state}
    assert [y.name for y in step.graph.output] == ["loss", *names["state"].values()]

    weights = {name: state[name] for name in names["weights"]}
    [held_out] = plain_session(written.evaluation).run(["loss"], batches[0] | weights)
    assert held_out == pytest.approx(made.evaluate(batches[0])["loss"], rel=1e-4)

    save_file(state, tmp_path / "trained.safetensors")
    ortgrad.export_state(model(), tmp_path / "trained.safetensors", tmp_path / "converted.onnx")
    made.export(tmp_path / "trained.onnx")
    assert_same(stored(tmp_path / "converted.onnx"), stored(tmp_path / "trained.onnx"), 1e-4)


def test_a_step_that_is_not_finite_returns_the_state_as_it_was(tmp_path):
    ortgrad.convert(stateful(), tmp_path, optimizer=ELABORATE)
    bad = {**DATA, "x": np.full_like(DATA["x"], np.nan)}
    losses, state = looped(tmp_path, [*BATCHES[:3], bad])
    assert np.isnan(losses[-1])
    assert_same(state, looped(tmp_path, BATCHES[:3])[1])


def test_a_state_goes_only_into_the_model_that_it_is_from(tmp_path):
    written, out = ortgrad.convert(mlp.build(), tmp_path, lora=ortgrad.LoRA(2)), tmp_path / "out"
    for model, edits in [
        (stateful(), {}),
        (mlp.build(), {}),
        (mlp.build(), {"lora": ortgrad.LoRA(3)}),
        (mlp.build(), {"lora": ortgrad.LoRA(2, alpha=5)}),
        (mlp.build(seed=1), {"lora": ortgrad.LoRA(2)}),
    ]:
        with pytest.raises(OrtgradError, match="that it was trained with"):
            ortgrad.export_state(model, written.state, out, **edits)
    assert not out.exists()
    ortgrad.export_state(mlp.build(), written.state, out, lora=ortgrad.LoRA(2))
    assert_same(stored(out), stored(mlp.build()))


def test_a_schedule_needs_its_length(tmp_path):
    with pytest.raises(OrtgradError, match="total_steps"):
        ortgrad.convert(
            mlp.build(), tmp_path, optimizer=optim.SGD(schedule=optim.Schedule("linear"))
        )
    assert not list(tmp_path.iterdir())
