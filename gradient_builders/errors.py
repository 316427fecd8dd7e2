"""The one exception that users need to catch."""


class OrtgradError(Exception):
    """Something is wrong with what ortgrad was given. The message names the cause and a remedy."""


def quoted(name: object) -> str:
    """A name from a model or a data file, as plain text that is safe to print."""
    text = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(name))
    return f'"{text}"' if len(text) <= 200 else f'"{text[:200]}..."'
