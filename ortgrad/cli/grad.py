"""`ortgrad grad`."""

from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from gradient_builders.errors import OrtgradError, plain
from ortgrad.cli import options
from ortgrad.cli.groups import with_groups
from ortgrad.cli.output import bytes_text, print_json, print_table
from ortgrad.cli.repair_options import RepairOptions
from ortgrad.guard import protect


@with_groups
def grad(
    model: options.Model,
    output: Annotated[Path, typer.Option("--out", "-o", metavar="OUT", help="The model to write.")],
    repairs: RepairOptions,
    of: options.Of = None,
    wrt: options.Wrt = None,
    kind: Annotated[
        Literal["gradient", "jvp", "hvp", "jacobian", "hessian"],
        typer.Option("--kind", help="Which derivative to write."),
    ] = "gradient",
    mode: Annotated[
        Literal["auto", "forward", "reverse"],
        typer.Option("--mode", help="How a Jacobian or a Hessian is computed."),
    ] = "auto",
    per_example: Annotated[
        bool, typer.Option("--per-example", help="A Jacobian or a Hessian for each row.")
    ] = False,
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
    """Write a model's gradient, or another derivative, as an ONNX model.

    Names may be globs. With --custom-ops, the result is loaded once to see that it can run.

    \b
    Example:
      ortgrad grad model.onnx -o gradient.onnx --of logits --wrt "fc2.*"
    """
    import ortgrad
    from ortgrad.files import check_destination

    check_destination(output)
    protect(*custom_ops or ())
    own: dict[str, Any] = {}
    if kind == "gradient":
        own = {"seed_with_ones": ones, "order": order}
    elif ones or order != 1:
        raise OrtgradError("--ones and --order are for a gradient. Leave them out, or --kind.")
    if kind in ("jacobian", "hessian"):
        own = {"mode": mode, "per_example": per_example}
    elif mode != "auto" or per_example:
        raise OrtgradError("--mode and --per-example need --kind jacobian or --kind hessian.")
    built = getattr(ortgrad, "gradient_graph" if kind == "gradient" else kind)(
        model,
        of,
        wrt,
        materialize_grads=materialize_grads,
        stop=stop or (),
        weights_as_inputs=weights_as_inputs,
        input_shapes=options.input_shapes(input_shape),
        padding_idx=options.padding_idx(padding_idx),
        target=options.target(device),
        **vars(repairs),
        **own,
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
    if skipped:
        print(
            f"Skipped the backward pass of {skipped['nodes']:,} nodes, and "
            f"{len(skipped['gradients']):,} zero gradients "
            f"({bytes_text(skipped['bytes'])} on each run)."
        )
    print(f"Wrote {plain(output)}, of {nodes:,} nodes.")
