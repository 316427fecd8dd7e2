"""Settings as JSON, in a model's metadata or in an adapter. docs/file-formats.md has the form."""

import json
import zlib
from collections.abc import Mapping
from dataclasses import asdict, fields, replace
from typing import Any, get_type_hints

from gradient_builders.errors import OrtgradError, quoted
from ortgrad.settings.files import Files
from ortgrad.settings.reader import read_files
from ortgrad.settings.record import Outputs, Settings, TextSettings
from ortgrad.settings.typed import as_type

Changes = dict[str, Any]
"""Values fit for JSON, by names such as "classes" and "text.pad_id"."""

_KEY, _VERSION = "ortgrad.settings", 1
_OWN_KEYS = {"classes": "ortgrad.classes", "feature_names": "ortgrad.columns"}
METADATA_KEYS = _KEY, *_OWN_KEYS.values()
_TEXT = "text."
_KINDS = {
    prefix + field.name: get_type_hints(record)[field.name]
    for prefix, record in (("", Settings), (_TEXT, TextSettings))
    for field in fields(record)
    if field.compare and field.name != "text"
}
# A folder says each of these as one thing, so an edit of it outdates them all.
_GROUPS = (
    ("text.max_length", "text.max_positions"),
    ("text.source_prefix", "text.prompts"),
    ("text.decoder_start", "text.target_prefix", "text.target_suffix", "text.target_problem"),
)


def difference(settings: Settings, base: Settings) -> Changes:
    values = ((name, _value(settings, name)) for name in _KINDS)
    return {name: value for name, value in values if value != _value(base, name)}


def changed(settings: Settings, changes: Mapping[str, Any]) -> Settings:
    """Raises a TypeError for a value of the wrong type. Names from a later release are left out."""
    values = {name: as_type(x, _KINDS[name]) for name, x in changes.items() if name in _KINDS}
    text = {name.removeprefix(_TEXT): values.pop(name) for name in [*values] if _TEXT in name}
    return replace(settings, text=replace(settings.text, **text), **values)


def read_settings(files: Files, metadata: Mapping[str, str], outputs: Outputs) -> Settings:
    """The metadata comes first, except where the files have been edited since it was written."""
    found = read_files(files)
    try:
        record = json.loads(metadata.get(_KEY, "{}"))
        if record.get("version", _VERSION) > _VERSION:
            raise OrtgradError(
                f"The model's settings have version {quoted(record['version'])}, and this ortgrad "
                f"reads version {_VERSION}. Upgrade ortgrad."
            )
        changes = {**record.get("values", {}), **_released(metadata)}
        for name, digest in record.get("files", {}).items() if files else ():
            if name in _KINDS and digest != _digest(found, name):
                changes.pop(name, None)
        return changed(replace(found, outputs=outputs).with_fitting_classes(), changes)
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise OrtgradError(
            f"The model's metadata entry {_KEY} is damaged. Export the model again, or remove it."
        ) from error


def as_metadata(settings: Settings, files: Files | None = None) -> dict[str, str | None]:
    """What the `files` that go with the model do not say. None is an entry to be removed."""
    said = read_files(files or Files())
    values = difference(settings, said)
    own = {name: value for name in _OWN_KEYS if (value := _value(settings, name))}
    record: dict[str, Any] = {"values": {n: x for n, x in values.items() if n not in own}}
    if files is not None:
        record["files"] = {name: _digest(said, name) for name in values | own}
    entries = {
        key: json.dumps(own[name]) if name in own else None for name, key in _OWN_KEYS.items()
    }
    text = json.dumps({"version": _VERSION, **record}) if any(record.values()) else None
    return entries | {_KEY: text}


def _released(metadata: Mapping[str, str]) -> Changes:
    """The entries that other programs read, and may have written."""
    found: Changes = {}
    for name, key in _OWN_KEYS.items():
        try:
            value = json.loads(metadata.get(key, "null"))
        except (ValueError, RecursionError):
            continue
        if name == "classes" and isinstance(value, list):
            found[name] = list(map(str, value))
        elif name == "feature_names" and isinstance(value, dict):
            found[name] = {k: list(map(str, x)) for k, x in value.items() if isinstance(x, list)}
    return found


def _value(settings: Settings, name: str) -> Any:
    value = getattr(settings.text if _TEXT in name else settings, name.removeprefix(_TEXT))
    return value if isinstance(value, str) else json.loads(json.dumps(value, default=_plain))


def _plain(value: Any) -> Any:
    """A dataclass leaves out its defaults, so that a new field changes no digest."""
    if hasattr(value, "tolist"):
        return value.tolist()
    usual = asdict(type(value)())
    return {
        name: x
        for name, x in asdict(value).items()
        if x != usual[name] and (x or usual[name] != ())
    }


def _digest(settings: Settings, name: str) -> str:
    names = next((group for group in _GROUPS if name in group), [name])
    value = [_value(settings, each) for each in names]
    return f"{zlib.crc32(json.dumps(value, sort_keys=True).encode()):08x}"
