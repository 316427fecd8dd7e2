"""The table of samples that drives the operator tests: one module of rows for each family."""

import importlib
import pkgutil
from collections import Counter


def all_samples():
    """Every row, by a unique name such as "Conv-3"."""
    counts, table = Counter(), {}
    for module in pkgutil.iter_modules(__path__):
        for sample in importlib.import_module(f"{__name__}.{module.name}").SAMPLES:
            table[f"{sample.name}-{counts[sample.name]}"] = sample
            counts[sample.name] += 1
    return table
