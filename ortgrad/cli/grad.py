"""`ortgrad grad`."""

from pathlib import Path
from typing import Annotated

import typer

from gradient_builders.errors import plain
from ortgrad.cli import options
from ortgrad.cli.output import bytes_text, print_json, print_table
from ortgrad.guard import protect


def grad(
    model: options.Model,
    output: Annotated[Path, typer.Option("--out", "-o", metavar="OUT", help="The model to write.")],
    of: options.Of = None,
    wrt: options.Wrt = None,
    ones: Annotated[
        bool, typer.Option("--ones", help="Differentiate the sum of --of, and take no seeds.")
    ] = False,
    order: Annotated[int, typer.Option(metavar="K", help="How often to differentiate.")] = 1,
    materialize_grads: Annotated[
        bool, typer.Option(help="Whether a gradient that is always zero gets an output.")
    ] = True,
    weights_as_inputs: Annotated[
        bool, typer.Option("--weights-as-inputs", help="Make the parameters inputs of the graph.")
    ] = False,
    stop: options.Stop = None,
    padding_idx: options.PaddingIdx = None,
    rules: options.Rules = None,
    custom_ops: options.CustomOps = None,
    input_shape: options.InputShape = None,
    device: options.DeviceKind = "cpu",
    as_json: options.Json = False,
) -> None:
    """Write a model's gradient as an ONNX model.

    Names may be globs. With --custom-ops, the result is loaded once to see that it can run.

    \b
    Example:
      ortgrad grad model.onnx -o gradient.onnx --of logits --wrt "fc2.*"
    """
    import ortgrad
    from ortgrad.files import check_destination

    check_destination(output)
    protect(*custom_ops or ())
    built = ortgrad.gradient_graph(
        model,
        of,
        wrt,
        materialize_grads=materialize_grads,
        seed_with_ones=ones,
        stop=stop or (),
        order=order,
        weights_as_inputs=weights_as_inputs,
        input_shapes=options.input_shapes(input_shape),
        padding_idx=options.padding_idx(padding_idx),
        target=options.target(device),
    )
    if custom_ops:
        ortgrad.check_loadable(built, custom_ops)
    built.save(output)

    nodes, skipped = len(built.to_ir().graph), built.skipped
    if as_json:
        names = {"seeds": built.seeds, "grads": built.grads}
        print_json({"output": output, "nodes": nodes, **names, "skipped": skipped})
        return
    print_table("Seeds", built.seeds.items())
    print_table("Gradients", ((x, name or "(zero)") for x, name in built.grads.items()))
    print(
        f"Skipped the backward pass of {skipped['nodes']:,} nodes, and "
        f"{len(skipped['gradients']):,} zero gradients "
        f"({bytes_text(skipped['bytes'])} on each run)."
    )
    print(f"Wrote {plain(output)}, of {nodes:,} nodes.")
