"""The one exception that users need to catch."""


class OrtgradError(Exception):
    """Something is wrong with what ortgrad was given. The message names the cause and a remedy."""


def plain(text: object) -> str:
    """Text in which nothing can command the terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def quoted(name: object) -> str:
    """A name from a model or a data file, as plain text that is safe to print."""
    text = plain(name)
    return f'"{text}"' if len(text) <= 200 else f'"{text[:200]}..."'
