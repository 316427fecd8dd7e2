"""A last layer that a file runs on the last token alone trains on every token."""

import numpy as np
import pytest

from ortgrad import Head, LoRA
from ortgrad.model.edits import Edits, load_edited
from tests.graphs import normal, parse
from tests.trainer.common import plain_session, trainer

IDS = np.array([[1, 4, 7, 2], [3, 3, 0, 8]])
NUMBERS = {"last": -1, "from_last": [-1], "end": [2**63 - 1], "time": [1]}
CUTS = {
    "builder": "one = Gather<axis = 1>(hidden, last) kept = Unsqueeze(one, time)",
    "list": "kept = Gather<axis = 1>(hidden, from_last)",
    "slice": "kept = Slice(hidden, from_last, end, time)",
    "count": """back = Neg(num_logits_to_keep) start = Reshape(back, time)
        kept = Slice(hidden, start, end, time)""",
}


def pruned(cut, classes=9, then="logits = MatMul(kept, out)"):
    count = ", int64 num_logits_to_keep" * (cut == "count")
    return parse(
        f"""m (int64[n,t] input_ids{count}) => (float[n,?,{classes}] logits) {{
            hidden = Gather(table, input_ids) {CUTS[cut]} {then}
        }}""",
        table=normal(9, 8),
        out=normal(8, classes),
        **{name: np.array(number) for name, number in NUMBERS.items()},
    )


@pytest.mark.parametrize("cut", CUTS)
def test_the_loss_is_that_of_every_token_and_the_export_stays_pruned(cut, tmp_path):
    made = trainer(pruned(cut), "causal_lm", lora=LoRA(2, targets="*"))
    logits = normal(9, 8)[IDS[:, :-1]].astype(float) @ normal(8, 9)
    right = np.take_along_axis(logits, IDS[:, 1:, None], 2)[..., 0]
    expected = (np.log(np.exp(logits).sum(2)) - right).mean()
    assert made.step({"input_ids": IDS, "target": IDS}) == pytest.approx(expected, rel=1e-5)

    made.export(tmp_path / "tuned.onnx")
    feed = {"input_ids": IDS} | ({"num_logits_to_keep": np.array(1)} if cut == "count" else {})
    (served,) = plain_session(tmp_path / "tuned.onnx").run(None, feed)
    whole = made.predict({"input_ids": IDS})["logits"]
    np.testing.assert_allclose(served, whole[:, -1:], atol=1e-5)


def test_the_view_for_generation_stays_pruned():
    assert load_edited(pruned("builder")).inference(cache=True).outputs["logits"].shape[1] == 1


def test_a_new_head_pools_the_states_from_before_the_pruning():
    assert load_edited(pruned("builder"), Edits(head=Head(2))).head.on == "hidden"


ATTENDS = """keys = Transpose<perm = [0, 2, 1]>(hidden) scores = MatMul(kept, keys)
    mixed = MatMul(scores, hidden) logits = MatMul(mixed, out)"""


@pytest.mark.parametrize("options", [{"classes": 3}, {"then": ATTENDS}], ids=["classes", "attends"])
def test_a_model_that_only_reads_its_last_token_stays_as_it_is(options):
    assert load_edited(pruned("list", **options)).graph.outputs["logits"].shape[1] == 1
