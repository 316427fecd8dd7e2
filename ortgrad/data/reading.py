"""What the readers of files share: optional packages, encodings and names as people type them."""

import codecs
import importlib.util
import logging
import unicodedata
from collections.abc import Sequence
from pathlib import Path

from gradient_builders.errors import OrtgradError, quoted
from ortgrad.graph.names import listing

_BYTE_ORDER_MARKS = {  # UTF-32 first: its mark starts with UTF-16's
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}


def require(module: str, extra: str) -> None:
    if importlib.util.find_spec(module) is None:
        raise OrtgradError(
            f"This needs {module}, which is not installed. "
            f'Install it with: pip install "ortgrad[{extra}]"'
        )


def read_text(path: Path, encoding: str | None) -> str:
    """A file's text, with every kind of line end as a newline."""
    content = path.read_bytes()
    marked = (name for mark, name in _BYTE_ORDER_MARKS.items() if content.startswith(mark))
    encoding = encoding or next(marked, None)
    try:
        text = content.decode(encoding) if encoding else _decode_unmarked(content, path)
    except (UnicodeError, LookupError) as error:
        raise OrtgradError(
            f"Cannot decode {quoted(path)}: {error}. Save it as UTF-8, or give its encoding."
        ) from error
    if "\0" in text:
        raise OrtgradError(
            f"{quoted(path)} is not plain text. Save it as UTF-8 text, or give its encoding."
        )
    return text.strip("\ufeff\x1a").replace("\r\n", "\n").replace("\r", "\n")


def _decode_unmarked(content: bytes, path: Path) -> str:
    try:
        return content.decode("utf-8")
    except UnicodeDecodeError:
        text = content.decode("cp1252")
    logging.getLogger("ortgrad").warning(
        "%s is not UTF-8, so it is read as Windows-1252. Give its encoding if that is wrong.",
        quoted(path),
    )
    return text


def tidy(text: str) -> str:
    """Text without the differences that nobody can see."""
    return " ".join(unicodedata.normalize("NFC", text).split())


def loose(name: str) -> str:
    """A name's letters and digits, which is about what an exporter keeps of a column's name."""
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKC", name).casefold())) or name


def matches(name: str, names: Sequence[str]) -> list[int]:
    """Where the name is: exactly, or else loosely."""
    exact = [index for index, other in enumerate(names) if other == name]
    return exact or [index for index, other in enumerate(names) if loose(other) == loose(name)]


def find(name: str, names: Sequence[str], kind: str, place: str, option: str | None) -> int:
    """Where the one column or key of this name is."""
    found = matches(name, names)
    if not found:
        remedy = f"Rename one, or choose with the {option} option" if option else "Rename one"
        there = listing(names, most=12)
        raise OrtgradError(f"There is no {kind} {quoted(name)} in {place}, only {there}. {remedy}.")
    if len(found) > 1:
        raise OrtgradError(f"There is more than one {kind} {quoted(name)} in {place}. Rename one.")
    return found[0]
