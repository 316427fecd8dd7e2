import warnings

from ortgrad import optim
from tests.cuda.observe import trace
from tests.trainer.common import DATA, trainer


def test_a_step_copies_only_the_batch_and_its_report(cuda):
    made = trainer(optimizer=optim.AdamW(clip_norm=1.0), device="cuda")
    with warnings.catch_warnings(action="ignore"):  # the stand-ins compute no values
        made.step(DATA)
        made.step(DATA)
        with trace() as seen:
            made.step(DATA)
    assert seen.upload == [array.nbytes for array in DATA.values()]
    assert (seen.download, seen.allocate) == ([16], [])
