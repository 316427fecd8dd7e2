"""Finding the declarations in a module that uses ctypes.

Its calls declare nothing but by the arguments that they pass, so `calls` records those in a run.
"""

import ctypes
import re

from tests.cuda.headers import names
from tests.cuda.headers.calls import c_type
from tests.cuda.headers.compiler import Assertion, identifiers, is_renamed
from tests.cuda.headers.in_c import layout


def assertions(file, namespace):
    found = list(names.constants(file, numbers(namespace), calls_out=True))
    for name, value in namespace.items():
        if isinstance(value, type) and issubclass(value, ctypes.Structure):
            body = " ".join(f"{c_type(kind)} {field};" for field, kind in value._fields_)
            found += layout(file, name, body, [field for field, _ in value._fields_])
    return found


def numbers(namespace):
    """A module's integer constants, and the entries of its tables of them."""
    found = {}
    for name, value in namespace.items():
        entries = value.items() if isinstance(value, dict) else ()
        for label, number in [(name, value), *((f"{name}[{key}]", x) for key, x in entries)]:
            if name.isupper() and type(number) is int:
                found[label] = number
    return found


def functions_named(text):
    return set(re.findall(rf'["\.]({names.FUNCTION})["(]', text))


def call_assertions(calls, enumerators):
    """Each argument has its parameter's size, and an enum's is one of the checked `enumerators`."""
    known = ", ".join(name for name in enumerators if name in identifiers())
    for function, result, arguments in calls:
        ours, real = (
            f"{result}({', '.join(kind for kind, _ in arguments)})",
            f"decltype({function})",
        )
        named = (
            f"is_named<Signature<{real}>::Parameter<{i}>>({value}, {known})"
            for i, (_, value) in enumerate(arguments)
            if value is not None
        )
        conditions = [str(int(not is_renamed(function))), f"stands_for<{ours}, {real}>()", *named]
        yield Assertion(f"a call of {function}", " && ".join(conditions))
