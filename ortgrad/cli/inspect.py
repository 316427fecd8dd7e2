"""`ortgrad inspect`."""

import dataclasses
from pathlib import Path

import ortgrad
from ortgrad.cli import options
from ortgrad.cli.output import bytes_text, plain, print_json, print_table


def inspect(
    model: options.ModelOrFolder,
    rules: list[Path] | None = options.RULES,
    input_shapes: list[str] | None = options.INPUT_SHAPES,
    as_json: bool = options.JSON,
) -> None:
    """Show a model's inputs, outputs and parameters, and whatever blocks a gradient.

    \b
    Example:
      ortgrad inspect model.onnx
    """
    found = ortgrad.inspect(model, input_shapes=options.input_shapes(input_shapes))
    if as_json:
        print_json(dataclasses.asdict(found))
        return
    print_table("Inputs", found.inputs.items())
    print_table("Outputs", found.outputs.items())
    tables = {"Parameters": found.parameters, "Other float constants": found.constants}
    for title, weights in tables.items():
        size = bytes_text(sum(w.bytes for w in weights.values()))
        print_table(
            f"{title} ({sum(w.elements for w in weights.values()):,} numbers, {size})",
            ((name, w.type, w.reason) for name, w in weights.items()),
        )
    print_table("Padding rows", found.padding_idx.items())
    print_table("Notes", ([note] for note in found.notes))
    print_table("Parameters that get no gradient", ([name] for name in found.unreached))
    print_table("Nodes without a gradient rule", ([*n.values()] for n in found.missing_rules))
    print(plain(found.blocked or "Nothing blocks the gradient."))
