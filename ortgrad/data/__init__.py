"""Turns files, arrays and loaders into checked batches. Knows nothing of graphs.

The caller describes each key that it wants with a `Field`:

    fields = [
        Field("x", np.dtype("float32"), ("batch", 64)),
        Field("target", np.dtype("int64"), ("batch",), valid=range(10), ignore_index=-100,
              target=True),
    ]

Give a target `optional=True` when predicting, and `per_row=False` to any key whose first axis is
not the batch (time-major sequences, a recurrent state, a graph's edges).

One batch, from a mapping or from a tuple of the inputs and then the targets:

    check = BatchChecker(fields)            # once
    arrays = check(batch)                   # contiguous arrays of the right types and shapes

A whole set, from a mapping of arrays, a path, a map-style dataset, batches or a `Dataset`:

    data = open_data(source, fields, DataOptions(target="species"))
    data.rows, data.batch_count(32)         # None where an iterable does not say
    data.options                            # with `classes` and `columns` as found: save
                                            # `dataclasses.asdict` of it, and read later files
                                            # (validation, prediction, resuming) with it
    train, held_out = data.split(0.1, seed=0)
    for batch in train.batches(Sampler(32, seed=0, epoch=3)):
        batch.arrays                        # this rank's share, already checked
        batch.rows                          # rows in the share (may be 0)
        batch.position                      # the `start` that resumes after this batch

The order depends on the sampler's seed and epoch alone. `prefetch` prepares the next batch on a
thread, which pays unless `data.in_memory`; close it (`contextlib.closing`) when leaving early.

For a model with a fixed batch size, `fixed_batch_size(fields)` gives it and
`pad_batch(batch.arrays, fields, size)` fills a short batch.
`find_classes(source, **options)` names the classes before there is a model, to size a new head.
Set `DataOptions(causal_lm=True)` for a language model's loss: the target is then the token ids,
not shifted, with `ignore_index` over the padding and the prompts. `preview` shows one example.
"""

from ortgrad.data.batch import BatchChecker, fixed_batch_size, pad_batch
from ortgrad.data.dataset import Batch, Dataset, Sampler, prefetch
from ortgrad.data.fields import Field
from ortgrad.data.opening import find_classes, open_data
from ortgrad.data.text.preview import Preview, preview
from ortgrad.data.options import DataOptions

__all__ = [
    "Batch",
    "BatchChecker",
    "DataOptions",
    "Dataset",
    "Field",
    "Preview",
    "Sampler",
    "find_classes",
    "fixed_batch_size",
    "open_data",
    "pad_batch",
    "prefetch",
    "preview",
]
