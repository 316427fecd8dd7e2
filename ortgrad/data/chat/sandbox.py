"""A program that renders a chat template: a line of JSON in, and a line out for each rendering.

Jinja's sandbox keeps a template from Python's objects and from files. It does not keep one from
looping for ever or filling the memory, so templates run in this process, which has limits and may
die. It imports nothing of ortgrad's. The dialect is the one that transformers gives templates.
"""

import faulthandler
import functools
import itertools
import json
import signal
import sys
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

_MOST_BYTES = 1 << 30
_DICT_ATTRIBUTES = frozenset(dir(dict))


class _Generation(Extension):
    """Accepts the tag with which some templates mark the assistant's text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


class _Environment(ImmutableSandboxedEnvironment):
    def getattr(self, obj: Any, attribute: str) -> Any:
        """Finds `message.role` without first raising an AttributeError, which is slow."""
        if type(obj) is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        return super().getattr(obj, attribute)


def _raise(message: str) -> NoReturn:
    raise TemplateError(message)


@functools.cache
def _compiled(source: str) -> Template:
    environment = _Environment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols]
    )
    environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    environment.globals |= {"raise_exception": _raise, "strftime_now": _now}
    return environment.from_string(source)


def _now(layout: str) -> str:
    return datetime.now().strftime(layout)


def _answer(source: str, variables: dict[str, Any], most: int) -> dict[str, str]:
    pieces, size = [], 0
    try:
        for piece in _compiled(source).generate(variables):
            pieces.append(piece)
            if (size := size + len(piece)) > most:
                return {"error": f"it writes more than {most} characters"}
    except MemoryError:
        return {"error": "it takes too much memory"}
    except Exception as error:  # a template can cause any
        return {"error": str(error)[:1000]}
    return {"text": "".join(pieces)}


def _end_after(seconds: float) -> None:
    """Ends this process, in a call into C too. 0 means never."""
    if sys.platform != "win32":
        signal.setitimer(signal.ITIMER_REAL, seconds)
    elif seconds:  # slower, since it starts a thread
        faulthandler.dump_traceback_later(seconds, exit=True)
    else:
        faulthandler.cancel_dump_traceback_later()


def _serve(seconds: float) -> None:
    if sys.platform != "win32":  # the parent may have ignored or blocked the signal
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])
    if sys.platform == "linux":
        import resource

        inherited, _ = resource.getrlimit(resource.RLIMIT_AS)
        limit = _MOST_BYTES if inherited < 0 else min(inherited, _MOST_BYTES)
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    sources = json.loads(sys.stdin.readline())
    for line in sys.stdin:
        name, chats, cuts = json.loads(line)
        for variables, (count, is_prompt) in itertools.product(chats, cuts):
            own = {"messages": variables["messages"][:count], "add_generation_prompt": is_prompt}
            _end_after(seconds)
            print(json.dumps(_answer(sources[name], variables | own, (1 << 20) + 16 * len(line))))
        _end_after(0)
        sys.stdout.flush()


if __name__ == "__main__":
    _serve(float(sys.argv[1]))
