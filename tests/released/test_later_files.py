"""As `test_files.py`, for the kinds of file that the first release did not write."""

from pathlib import Path

import pytest

from ortgrad import testing
from tests.released import runs
from tests.released.runs import DATA, stepped, trainer
from tests.trainer.common import assert_same

RELEASES = [path.parent for path in Path(__file__).parent.glob("*/baseline.safetensors")]
INPUTS = {name: DATA[name] for name in ("ids", "x")}

pytestmark = pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)


def test_a_baseline_compares(release):
    assert testing.compare(runs.repeatable(), release / "baseline.safetensors")


def test_a_moving_average_goes_on(release):
    resumed = trainer(ema=0.5)
    resumed.load_checkpoint(release / "ema.safetensors")
    whole = stepped(trainer(ema=0.5), 4)
    assert_same(stepped(resumed, 2).averaged_weights, whole.averaged_weights, 1e-5)


def test_a_private_run_goes_on_with_what_it_has_spent(release):
    pytest.importorskip("dp_accounting")
    resumed = runs.private()
    resumed.load_checkpoint(release / "private.safetensors")
    whole = stepped(runs.private(), 4)
    assert_same(stepped(resumed, 2).parameters, whole.parameters, 1e-5)
    assert resumed.epsilon == whole.epsilon


def test_a_dora_adapter_applies(release):
    adapted, trained = trainer(lora=release / "dora.safetensors"), stepped(trainer(**runs.DORA), 2)
    assert_same(adapted.predict(INPUTS), trained.predict(INPUTS), 1e-5)
