"""`ortgrad.find_classes`."""

from typing import Any

from ortgrad.arguments import check_keywords
from ortgrad.data import sources
from ortgrad.data.options import DataOptions


def find_classes(data: Any, **data_options: Any) -> list[str]:
    """The labels in what `Trainer.fit` takes, to size a new `Head` before there is a trainer."""
    check_keywords(find_classes, data_options, vars(DataOptions()))
    return list(sources.find_classes(data, DataOptions(**data_options)))
