"""`ortgrad grad`."""

import math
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
    from gradient_builders.core import dims
    from ortgrad.autodiff.gradient_graph import build, check_order, skipped_nodes
    from ortgrad.autodiff.options import GradientOptions
    from ortgrad.autodiff.request import Request
    from ortgrad.files import check_destination

    check_order(order)
    check_destination(output)
    protect(*custom_ops or ())
    shapes, rows = options.input_shapes(input_shape), options.padding_idx(padding_idx)
    how = GradientOptions(stop or (), None, None, shapes, rows, options.target(device))
    request = Request.resolve(model, of, wrt, how)
    built = build(request, order, materialize_grads, ones, weights_as_inputs)
    written = built.to_ir()
    if custom_ops:
        from ortgrad.runtime import Session

        Session(written, custom_ops=custom_ops, optimize=False)
    built.save(output)

    left_out = [name for name, gradient in built.grads.items() if gradient is None]
    sizes = ((x, dims.static(x.spec.shape)) for x in request.tensors(left_out))
    size = sum(math.prod(shape) * x.dtype.bitwidth // 8 for x, shape in sizes if shape is not None)
    nodes = skipped_nodes(request)
    if as_json:
        print_json(
            {
                "output": output,
                "nodes": len(written.graph),
                "seeds": built.seeds,
                "grads": built.grads,
                "skipped": {"nodes": nodes, "gradients": left_out, "bytes": size},
            }
        )
        return
    print_table("Seeds", built.seeds.items())
    print_table("Gradients", ((x, name or "(zero)") for x, name in built.grads.items()))
    print(
        f"Skipped the backward pass of {nodes:,} nodes, and {len(left_out):,} zero gradients "
        f"({bytes_text(size)} on each run)."
    )
    print(f"Wrote {plain(output)}, of {len(written.graph):,} nodes.")
