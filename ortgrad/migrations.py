"""Bringing the JSON record of an older file up to date, so that readers know only today's.

Values are spelled out here, since they must stay as they are when today's defaults change.
"""

from collections.abc import Iterable, Sequence
from itertools import product
from typing import Any

Record = dict[str, Any]

# Version 0.1 did not record how an export was repaired. By default it repaired nothing, which comes
# first here. But a run may have asked for what is now the default, and only its tensors tell.
UNRECORDED_REPAIRS: list[Record] = [
    {"tie": tie, "untie": untie, "detach": False, "batch_norm": mode}
    for mode, tie, untie in product(("as_written", "auto"), (False, True), (False, True))
]


def upgraded(record: Record) -> list[Record]:
    """The current records that a file's record may stand for, the likeliest first."""
    choices = [record["repairs"]] if "repairs" in record else UNRECORDED_REPAIRS
    return [{"attributes": None} | record | {"repairs": repairs} for repairs in choices]


def upgraded_adapter(record: Record) -> Record:
    """An adapter of version 1 has no setup."""
    return {"setup": {"per_node": True}} | upgraded(record)[0]


def upgraded_checkpoint(record: Record) -> list[Record]:
    """As `upgraded`, for a checkpoint of format version 1."""
    progress = {key: x for key, x in record["progress"].items() if key != "best_score"}
    if progress.get("best_step") is None:  # each epoch had one report
        steps = {report["epoch"]: report["step"] for report in progress["history"]}
        progress["best_step"] = steps.get(progress["best_epoch"])
    data = {"add_eos": False, "group_by_length": False} | record["data"]
    return upgraded(record | {"progress": progress, "data": data, "settings": None, "recipe": {}})


def upgraded_data(record: Record, input_shapes: Iterable[Sequence[object]]) -> Record:
    """A checkpoint's data options. In version 1, images had defaults that no file could change."""
    data: Record = record.get("data", {})
    if record.get("settings", {}) is not None:
        return data
    layouts = (x for s in input_shapes if len(s) == 4 for x in (s[1:], (s[3], *s[1:3])))
    sides = next((sides for channels, *sides in layouts if channels in (1, 3)), None)
    if sides is None:  # it takes no images, so its export is to say nothing of them
        return data | {"image_crop": "auto"}
    size = [side if isinstance(side, int) else 224 for side in sides]
    usual = {"image_size": size, "image_mean": "imagenet", "image_std": "imagenet"}
    return data | {name: value for name, value in usual.items() if data.get(name) is None}
