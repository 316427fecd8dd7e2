"""Finding the declarations in a C source."""

import re

from tests.cuda.headers import names
from tests.cuda.headers.compiler import Assertion, identifiers, is_renamed, parameter_names

_TYPE = r"(?:(?:const|unsigned|enum|struct) )*\w+[ *]+(?:const[ *]+)?"
_POINTER = rf"({_TYPE})\(\*(\w+)\)\(([^()]*)\)"


def assertions(file, text):
    text = " ".join(re.sub(r"//.*|/\*.*?\*/", "", text).split())
    functions = [*_functions(file, text), *_slots(file, text)]
    values = {}
    for body in re.findall(r"enum (?!OrtApi)\w* ?\{([^}]*)\}", text):
        values |= _enumerators(body)
    values |= dict(re.findall(r"#define (\w+) (-?\d\w*)", text))
    return [
        *functions,
        *_structs(file, text),
        *names.constants(file, values, calls_out=bool(functions)),
    ]


def _enumerators(body):
    """With their values. An enum that gives none only numbers things of our own."""
    values, value = {}, "-1"
    for name, given in re.findall(r"(\w+)(?: = ([^,]+))?", body) if "=" in body else ():
        values[name] = value = given.strip() or f"{value} + 1"
    return values


def _functions(file, text):
    """Those that we call through a pointer or a typedef, and those that a stand-in defines."""
    called = re.findall(_POINTER, text) + re.findall(rf"typedef ({_TYPE})(\w+)\(([^()]*)\)", text)
    defined = re.findall(rf"({_TYPE})(\w+)\(((?:[^()]|\([^()]*\))*)\) ?\{{", text)
    for test, found in (("stands_for", called), ("implements", defined)):
        for result, name, parameters in found:
            if re.fullmatch(names.FUNCTION, real := names.theirs(file, name)):
                ours = f"{_known(result)}({_parameters(parameters)})"
                is_right = test == "implements" or (
                    _in_order(parameters, real) and not is_renamed(real)
                )
                condition = f"{int(is_right)} && {test}<{ours}, decltype({real})>()"
                yield Assertion(f"{file}: {name}", condition)


def _slots(file, text):
    """Places in the runtime's table of functions, and the calls through them."""
    for body in re.findall(r"enum OrtApi \{([^}]*)\}", text):
        for name, place in _enumerators(body).items():
            yield Assertion(f"{file}: {name}", f"offsetof(OrtApi, {name}) == {place} * 8")
            for call in re.finditer(rf"ORT\({name},", text):
                real, count = f"SignatureOf<decltype(OrtApi::{name})>", _count(text[call.end() :])
                condition = f"{real}::count == {count} && {real}::takes_words"
                yield Assertion(f"{file}: {name}", condition)


def _structs(file, text):
    for body, name in re.findall(r"typedef struct \{([^}]*)\} (\w+);", text):
        if re.match(r"Ort|DL|CU|cu", name) and name in identifiers():
            fields = re.findall(r"(\w+)[,;]", re.sub(_POINTER, r"\2", body))
            yield from layout(file, name, body, fields)


def layout(file, name, body, fields):
    """That a struct with this body lies in memory as the maker's does."""
    real, ours = names.theirs(file, name), f"struct Ours {{ {body} }};"
    yield Assertion(f"{file}: {name}", f"sizeof(Ours) == sizeof({real})", ours)
    for field in fields:
        path = names.theirs(file, field)
        condition = (
            f"offsetof(Ours, {field}) == offsetof({real}, {path}) && "
            f"stands_for<decltype(Ours::{field}), decltype({real}().{path})>()"
        )
        yield Assertion(f"{file}: {name}.{field}", condition, ours)


def _parameters(listed):
    return ", ".join(_known(x) for x in listed.split(",") if x.strip() != "...")


def _known(declaration):
    """With void for the stand-ins' own types, to which they only point."""
    base = re.match(r" ?(?:const )?(\w+)", declaration)[1]
    return declaration if base in identifiers() else declaration.replace(base, "void", 1)


def _in_order(parameters, function):
    """Types cannot show that two ints are swapped. Names can, where ours are the header's."""
    real = parameter_names(function)
    ours = ["".join(re.findall(r"[ *](\w+)$", x.strip())) for x in parameters.split(",")]
    return all(real.index(name) == i for i, name in enumerate(ours) if name and name in real)


def _count(arguments):
    """How many there are before the closing parenthesis."""
    depth, count = 0, 1
    for character in re.sub(r'"[^"]*"', "", arguments):
        depth += (character == "(") - (character == ")")
        count += character == "," and not depth
        if depth < 0:
            break
    return count
