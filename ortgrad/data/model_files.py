"""The small files that are published with a model, such as `config.json`."""

import json
from pathlib import Path
from typing import Any

from gradient_builders.errors import OrtgradError, quoted
from ortgrad.data.reading import require
from ortgrad.data.sources.decoding import read_text


def file_beside(place: str | None, name: str) -> Path | None:
    """The file of this name, if there is one. `place` is a file, a folder or a name on the hub."""
    if place is None:
        return None
    path = Path(place)
    if path.exists() or path.suffix == ".json" or path.is_absolute():
        path = (path if path.is_dir() else path.parent) / name
        return path if path.is_file() else None
    require("huggingface_hub", "text")
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(str(place), name))
    except errors.EntryNotFoundError:
        return None
    except (OSError, ValueError) as error:
        raise OrtgradError(
            f"Cannot get {name} of {quoted(place)}: {quoted(error)}. Give a folder that holds it, "
            "or a name on the Hugging Face hub."
        ) from error


def settings_beside(place: str | None, name: str) -> dict[str, Any]:
    """The JSON object in that file. It is empty if there is no such file."""
    if (path := file_beside(place, name)) is None:
        return {}
    try:
        return {**json.loads(read_text(path))}
    except (ValueError, TypeError, RecursionError) as error:
        raise OrtgradError(f"{quoted(path)} holds no JSON object. Download it again.") from error
