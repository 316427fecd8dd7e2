"""`ortgrad train`."""

import contextlib
import logging
import os
import sys
from pathlib import Path
from typing import Any, Literal

import typer

import ortgrad
from ortgrad import OrtgradError
from ortgrad.cli import functions, options
from ortgrad.cli.data_options import Data
from ortgrad.cli.groups import OptionGroup, flag, given, option
from ortgrad.cli.output import plain, print_json, print_table
from ortgrad.cli.settings import CONFIG
from ortgrad.cli.training_options import EditOptions, LossOptions, OptimizerOptions, StepOptions

_PROFILE_ROWS = 15


class Fit(OptionGroup):
    """Epochs, validation and checkpoints."""

    epochs: int | None = option("N", "Epochs to train. By default 1, or what --max-steps needs.")
    batch_size: int | None = option("N", "The batch size. By default one that suits the job.")
    batch_tokens: int | None = option("N", "The most tokens in a batch, padding included.")
    max_steps: int | None = option("N", "Stop after N updates.")
    shuffle: bool | None = flag("--shuffle/--no-shuffle", "Shuffle the data. On by default.")
    validation: str | None = option("PATH|X", "Validation data, or the fraction to hold out.")
    validate_every: int | None = option("N", "Validate every N steps, and not after each epoch.")
    metrics: list[str] | None = option("NAME", "A validation metric: f1, iou, top5...", "--metric")
    text_metrics: list[str] | None = functions.TEXT_METRICS
    monitor: str | None = option(
        "NAME", "The metric that picks the best epoch. By default the loss, or GRPO's reward."
    )
    patience: int | None = option("N", "Stop after N validations without improvement.")
    keep_best: bool | None = flag("--keep-best", "Write the best epoch's weights, not the last's.")
    checkpoint: Path | None = option(
        "FILE", "Save a checkpoint here after each epoch. By default only Ctrl-C saves one."
    )
    checkpoint_every: int | None = option("N", "Save a checkpoint every N steps, not each epoch.")
    resume: bool | None = flag("--resume", "Resume from the checkpoint, if it exists.")

    def for_fit(self, export: "ortgrad.Export") -> dict[str, Any]:
        keywords = self.keywords() | {"export": export}
        for name in ("metrics", "text_metrics"):  # they are the trainer's
            keywords.pop(name, None)
        if self.validation is not None and not Path(self.validation).exists():
            with contextlib.suppress(ValueError):
                keywords["validation"] = float(self.validation)
        if self.checkpoint is None:
            keywords["checkpoint"] = export.beside("checkpoint")
            keywords.setdefault("checkpoint_every", 0)
        return keywords


class Outputs(OptionGroup):
    """Further outputs."""

    save_adapter: Path | None = option("PATH", "Also write the LoRA adapters alone.")
    adapter_format: Literal["ortgrad", "peft", "onnx"] = option(
        None, "Save adapters as one file, PEFT's folder or an .onnx_adapter.", default="ortgrad"
    )
    log: Path | None = option("FILE", "Write a log in JSON Lines.")
    tensorboard: Path | None = option("DIR", "Write a log for TensorBoard.")
    plot: Path | None = option("FILE", "Plot the loss: .png, .svg or .pdf.")
    profile: bool | None = flag("--profile", "Time the first steps, and write OUT.trace.json.")

    def callbacks(self) -> "list[ortgrad.callbacks.Callback]":
        from ortgrad.callbacks import JsonLog, LossCurve, ProgressBar, TensorBoard

        wanted = [(JsonLog, self.log), (TensorBoard, self.tensorboard), (LossCurve, self.plot)]
        return [ProgressBar(), *(make(path) for make, path in wanted if path)]


class Execution(options.Runtime):
    """Memory, speed and debugging."""

    recompute: list[str] | None = option("auto|GLOB", "Nodes to recompute in the backward pass.")
    tf32: bool | None = flag("--tf32/--no-tf32", "Use TF32 for matmuls on CUDA. On by default.")
    cuda_graph: bool | None = flag("--cuda-graph", "Capture the step as a CUDA graph.")
    shard: bool | None = flag("--shard", "Under torchrun, shard the optimizer's state over ranks.")
    rank_timeout: int | None = option("SECONDS", "Under torchrun, how long to wait for a rank.")
    detect_anomaly: bool | None = flag("--detect-anomaly", "Stop at a NaN, and name its node.")

    def keywords(self) -> dict[str, Any]:
        return super().keywords() | ({"recompute": "auto"} if self.recompute == ["auto"] else {})


def train(
    model: options.ModelOrFolder,
    out: options.Out,
    dataset: Data,
    objective: LossOptions,
    fit: Fit,
    optimizing: OptimizerOptions,
    edits: EditOptions,
    step: StepOptions,
    backward: options.BackwardOptions,
    execution: Execution,
    outputs: Outputs,
    config: Path | None = CONFIG,
    as_json: bool = options.JSON,
) -> None:
    """Train a model on data, and write the trained model.

    The status is 1 if training diverges. Under torchrun, all ranks train together.

    \b
    Example:
      ortgrad train model.onnx --data data.npz --loss cross_entropy --epochs 5 -o trained.onnx
    """
    distributed = "RANK" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1"
    is_quiet = distributed and os.environ["RANK"] != "0"
    if is_quiet:  # it would only repeat what rank 0 says
        logging.getLogger("ortgrad").setLevel(logging.ERROR)
    if outputs.save_adapter and edits.lora is None and not edits.adapter:
        raise OrtgradError("--save-adapter has no adapters to save. Add --lora RANK.")
    export = ortgrad.Export(out, outputs.save_adapter, outputs.adapter_format)
    fitting, data_options = fit.for_fit(export), dataset.keywords()
    trace = export.beside("trace") if outputs.profile else None
    profiler = ortgrad.callbacks.Profiler(trace) if trace else None
    callbacks = [*outputs.callbacks(), *filter(None, [profiler])]
    label = data_options.get("target")
    optimizer = optimizing.keywords()
    is_private = "privacy" in optimizer["optimizer_options"]
    if is_private and edits.head == "auto" and not dataset.classes:
        raise OrtgradError("Private training cannot count the data's classes. Give each --class.")
    trainer = ortgrad.Trainer(
        model,
        target=label if isinstance(label, str) else "target",
        metrics=[*(fit.metrics or ()), *functions.text_metrics(fit.text_metrics)],
        profile=bool(trace) and not is_quiet,
        distributed=distributed,
        **objective.keywords(),
        **optimizer,
        **edits.keywords(lambda: len(ortgrad.find_classes(dataset.data, **data_options))),
        **step.keywords(),
        **backward.keywords(),
        **execution.keywords(),
    )
    with trainer, ortgrad.protect_files([config]):
        _ = trainer.epsilon  # if dp-accounting is needed and missing, say so before training
        try:
            history = trainer.fit(dataset.data, callbacks=callbacks, **fitting, **data_options)
        except ortgrad.DivergedError as error:
            print(f"Error: {plain(error)}", file=sys.stderr)
            raise typer.Exit(1) from error
        if is_quiet:
            return
        run, kept = trainer.run_info, trainer.best_epoch if fit.keep_best else None
        result = {
            "output": out,
            "steps": trainer.steps,
            **given(**vars(trainer.summary)),
            **({"epsilon": trainer.epsilon} if is_private else {}),
            **(reported.numbers() if (reported := kept or next(reversed(history), None)) else {}),
            **({"best_epoch": kept.epoch, "best_step": kept.step} if kept else {}),
            **given(classes=trainer.classes, trace=trace),
        }
    times, rates = (profiler.milliseconds, profiler.rates) if profiler else ({}, {})
    if as_json:
        epochs = [
            {"epoch": report.epoch, "step": report.step, **report.numbers()} for report in history
        ]
        profile = {"profile": {**times, "rates": rates}} if times else {}
        print_json({**result, "options": run["options"], "history": epochs, **profile})
        return
    print_table("Trained", [(name.replace("_", " "), _text(x)) for name, x in result.items()])
    for kind, table in times.items():
        shown = rates if kind == "by_operator" else {}
        rows = [(f"{ms:9.3f}", name, _rate(**shown.get(name, {}))) for name, ms in table.items()]
        print_table(f"Milliseconds per step, {kind.replace('_', ' ')}", rows[:_PROFILE_ROWS])


def _rate(flops_per_second: float = 0, bytes_per_second: float = 0) -> str:
    rates = {"GB/s": bytes_per_second, "GFLOP/s": flops_per_second}
    return "  ".join(f"{rate / 1e9:6.1f} {unit}" for unit, rate in rates.items() if rate)


def _text(value: object) -> str:
    if isinstance(value, list):
        return ", ".join(value)
    return f"{value:.4g}" if isinstance(value, float) else str(value)
