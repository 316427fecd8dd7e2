"""`ortgrad grad`."""

from pathlib import Path
from typing import Any, Literal

import ortgrad
from ortgrad import OrtgradError
from ortgrad.cli import options
from ortgrad.cli.groups import OptionGroup, flag, option
from ortgrad.cli.output import bytes_text, plain, print_json, print_table


class DerivativeOptions(OptionGroup):
    """The derivative."""

    kind: Literal["gradient", "jvp", "hvp", "jacobian", "hessian"] = option(
        None, "Which derivative to write. By default the gradient.", default="gradient"
    )
    of: list[str] | None = options.OF
    wrt: list[str] | None = option("NAME", "A tensor to differentiate by. By default parameters.")
    seed_with_ones: bool | None = flag("--ones", "Differentiate the sum of --of: take no seeds.")
    order: int | None = option("K", "The order of a gradient. By default 1.")
    mode: Literal["auto", "forward", "reverse"] | None = option(
        None, "The mode of autodiff for a Jacobian or a Hessian. By default auto."
    )
    per_example: bool | None = flag("--per-example", "Write a Jacobian or a Hessian for each row.")
    materialize_grads: bool | None = flag(
        "--materialize-grads/--no-materialize-grads",
        "Give a gradient that is always zero an output. On by default.",
    )
    weights_as_inputs: bool | None = flag("--weights-as-inputs", "Make the parameters inputs.")

    def keywords(self) -> dict[str, Any]:
        if self.kind != "gradient" and (self.seed_with_ones or self.order):
            raise OrtgradError("--ones and --order are for a gradient. Leave them out, or --kind.")
        if self.kind not in ("jacobian", "hessian") and (self.mode or self.per_example):
            raise OrtgradError("--mode and --per-example need --kind jacobian or --kind hessian.")
        return {name: value for name, value in super().keywords().items() if name != "kind"}


def grad(
    model: options.ModelOrFolder,
    out: options.Out,
    derivative: DerivativeOptions,
    backward: options.BackwardOptions,
    custom_ops: list[Path] | None = options.CUSTOM_OPS,
    device: str = options.DEVICE_KIND,
    as_json: bool = options.JSON,
) -> None:
    """Write a model's gradient, or another derivative, as an ONNX model.

    Names may be globs. With --custom-ops, the result is loaded once to see that it can run.

    \b
    Example:
      ortgrad grad model.onnx -o gradient.onnx --of logits --wrt "fc2.*"
    """
    keywords = derivative.keywords() | backward.keywords()
    build = getattr(ortgrad, "gradient_graph" if derivative.kind == "gradient" else derivative.kind)
    with ortgrad.protect_files(custom_ops or (), [out]):
        built = build(model, target=options.device_kind(device), **keywords)
        if custom_ops:
            ortgrad.check_loadable(built, custom_ops)
        built.save(out)

    nodes, skipped = len(built.to_ir().graph), built.skipped
    if as_json:
        names = {"seeds": built.seeds, "grads": built.grads}
        print_json({"output": out, "nodes": nodes, **names, "skipped": skipped})
        return
    print_table("Seeds", built.seeds.items())
    print_table("Gradients", ((x, name or "(zero)") for x, name in built.grads.items()))
    if skipped:
        print(
            f"Skipped the backward pass of {skipped['nodes']:,} nodes, and "
            f"{len(skipped['gradients']):,} zero gradients "
            f"({bytes_text(skipped['bytes'])} on each run)."
        )
    print(f"Wrote {plain(out)}, of {nodes:,} nodes.")
