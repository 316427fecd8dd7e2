"""Turns files, records, arrays and loaders into checked batches. Knows nothing of graphs.

    source ─ records ─ parts ─ examples ─ sampler ─ collator ─ batch

The caller describes each key that it wants with a `Field`, and then opens the data:

    data = open_data(source, fields, DataOptions(target="species"), model_settings)
    train, held_out = data.split(0.1, seed=0)
    for batch in train.batches(Sampler(32, seed=0, epoch=3)):
        batch.arrays                        # this rank's share, already checked

`sources/` gives records in blocks, whatever holds them. `kinds.py` chooses the parts that make an
example of a record, and `pipeline.py` applies them. Arrays and tables of numbers need no parts.
`dataset.py` orders them all. `data.options` has what was found, such as the classes: read later
files with it. `BatchChecker` checks a single batch.
"""

from ortgrad.data.batch import BatchChecker, fixed_batch_size, pad_batch
from ortgrad.data.dataset import Batch, Dataset, Sampler, prefetch
from ortgrad.data.fields import Field
from ortgrad.data.opening import find_classes, open_data
from ortgrad.data.options import DataOptions

__all__ = [
    "Batch",
    "BatchChecker",
    "DataOptions",
    "Dataset",
    "Field",
    "Sampler",
    "find_classes",
    "fixed_batch_size",
    "open_data",
    "pad_batch",
    "prefetch",
]
