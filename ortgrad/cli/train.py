"""`ortgrad train`."""

import contextlib
import logging
import os
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from gradient_builders.errors import OrtgradError, plain
from ortgrad.cli import options
from ortgrad.cli.groups import Config, option, with_groups
from ortgrad.cli.options import repeatable
from ortgrad.cli.output import print_json, print_table
from ortgrad.cli.training_options import Edits, Goal, Optimizing, given

_PROFILE_ROWS = 15


@dataclass
class Data:
    data: Annotated[
        Path,
        option("--data", "FILE", "An .npz, a table, JSON Lines, or a folder of data files."),
    ]
    target: Annotated[
        list[str] | None, repeatable("--target", "COLUMN", "The label's column or key.")
    ] = None
    classes: Annotated[
        list[str] | None, repeatable("--class", "LABEL", "The classes, in the model's order.")
    ] = None
    columns: Annotated[
        list[str] | None, repeatable("--column", "NAME", "A feature's column, or a text's key.")
    ] = None
    allow_nan: Annotated[bool, option("--allow-nan", None, "Let missing values through.")] = False
    decimal: Annotated[str | None, option("--decimal", ".|,", "A table's decimal mark.")] = None
    encoding: Annotated[str | None, option("--encoding", "NAME", "Of a text file.")] = None
    image_size: Annotated[
        list[int] | None, repeatable("--image-size", "N", "A side, or height and then width.")
    ] = None
    image_crop: Annotated[
        float | None, option("--image-crop", "X", "The part that the crop keeps. 0 stretches.")
    ] = None
    image_mean: Annotated[
        list[float] | None, repeatable("--image-mean", "X", "For all channels, or for each.")
    ] = None
    image_std: Annotated[list[float] | None, repeatable("--image-std", "X", "Likewise.")] = None
    image_range: Annotated[
        list[float] | None, repeatable("--image-range", "X", "Black, then white, past 8 bits.")
    ] = None
    random_flip: Annotated[
        str | None, option("--random-flip", "KIND", "In training: horizontal, vertical or both.")
    ] = None
    random_crop: Annotated[
        float | None, option("--random-crop", "X", "In training, keep at least this of each side.")
    ] = None
    mask_values: Annotated[
        list[str] | None, repeatable("--mask-value", "N|#RRGGBB", "Each class's, in order.")
    ] = None
    mask_ignore: Annotated[
        str | None, option("--mask-ignore", "N|#RRGGBB", "Pixels to leave out. By default 255.")
    ] = None
    tokenizer: Annotated[
        str | None, option("--tokenizer", "FILE|NAME", "A tokenizer.json, a folder or a hub name.")
    ] = None
    max_length: Annotated[int | None, option("--max-length", "N", "In tokens.")] = None
    max_target_length: Annotated[
        int | None, option("--max-target-length", "N", "Of the text that a decoder writes.")
    ] = None
    source_prefix: Annotated[
        str | None, option("--source-prefix", "TEXT", "Goes before each source text.")
    ] = None
    decoder_start: Annotated[
        str | None, option("--decoder-start", "TOKENS", "By default, as config.json says.")
    ] = None
    preprocessor: Annotated[
        str | None, option("--preprocessor", "DIR|NAME", "Has audio's preprocessor_config.json.")
    ] = None
    sampling_rate: Annotated[
        int | None, option("--sampling-rate", "HZ", "By default the preprocessor's.")
    ] = None
    split_pairs: Annotated[
        bool | None, option("--split-pairs/--join-pairs", None, "Two texts as two rows, or as one.")
    ] = None
    chat_template: Annotated[
        str | None, option("--chat-template", "FILE", "Jinja, in place of the tokenizer's own.")
    ] = None
    add_eos: Annotated[
        bool | None, option("--add-eos/--no-add-eos", None, "End plain text. On by default.")
    ] = None
    group_by_length: Annotated[
        bool | None, option("--group-by-length/--no-group-by-length", None, "On by default.")
    ] = None
    packing: Annotated[
        bool | None, option("--packing", None, "Let a batch's examples share rows.")
    ] = None

    def arguments(self) -> dict[str, Any]:
        chosen = {n: v for n, v in given(**vars(self)).items() if v != [] and n != "data"}
        for name in ("target", "image_size"):
            if len(chosen.get(name, ())) == 1:
                [chosen[name]] = chosen[name]
        return chosen | ({"image_crop": None} if self.image_crop == 0 else {})

    def count_classes(self) -> int:
        from ortgrad.data import DataOptions, find_classes

        return len(find_classes(self.data, DataOptions(**self.arguments())))


@dataclass
class Run:
    epochs: Annotated[
        int | None, option("--epochs", "N", "By default 1, or as many as --max-steps needs.")
    ] = None
    batch_size: Annotated[
        int | None, option("--batch-size", "N", "By default the model's own, or 32.")
    ] = None
    max_steps: Annotated[int | None, option("--max-steps", "N", "Stop after so many.")] = None
    shuffle: Annotated[bool, option("--shuffle/--no-shuffle", None, "On by default.")] = True
    validation: Annotated[
        str | None, option("--validation", "FILE|X", "More data, or the fraction to hold out.")
    ] = None
    validate_every: Annotated[
        int | None, option("--validate-every", "N", "After every N steps, not after each epoch.")
    ] = None
    monitor: Annotated[
        str, option("--monitor", "NAME", "What picks the best epoch: loss, accuracy, mae...")
    ] = "loss"
    patience: Annotated[
        int | None, option("--patience", "N", "Stop after N validations without a better one.")
    ] = None
    keep_best: Annotated[bool, option("--keep-best", None, "Write the best epoch.")] = False
    checkpoint: Annotated[
        Path | None,
        option("--checkpoint", "FILE", "Saved after each epoch. Otherwise only Ctrl-C saves one."),
    ] = None
    checkpoint_every: Annotated[
        int | None, option("--checkpoint-every", "N", "Save after every N steps instead.")
    ] = None
    resume: Annotated[bool, option("--resume", None, "Go on from the checkpoint.")] = False

    def arguments(self, out: Path) -> dict[str, Any]:
        chosen = dict(vars(self))
        if self.validation is not None and not Path(self.validation).exists():
            with contextlib.suppress(ValueError):
                chosen["validation"] = float(self.validation)
        if self.checkpoint is None:
            chosen["checkpoint"] = _beside(out, "checkpoint.safetensors")
            chosen["checkpoint_every"] = self.checkpoint_every or 0
        return chosen


@dataclass
class Records:
    log: Annotated[Path | None, option("--log", "FILE", "A log in JSON Lines.")] = None
    tensorboard: Annotated[Path | None, option("--tensorboard", "DIR", "A log for it.")] = None
    plot: Annotated[Path | None, option("--plot", "FILE", "A picture of the loss.")] = None

    def callbacks(self) -> list[Any]:
        from ortgrad.callbacks import JsonLog, LossCurve, ProgressBar, TensorBoard

        wanted = [(JsonLog, self.log), (TensorBoard, self.tensorboard), (LossCurve, self.plot)]
        return [ProgressBar(), *(make(path) for make, path in wanted if path)]


@with_groups
def train(
    model: options.ModelOrFolder,
    out: Annotated[Path, typer.Option("--out", "-o", metavar="OUT", help="The model to write.")],
    reading: Data,
    goal: Goal,
    optimizing: Optimizing,
    edits: Edits,
    run: Run,
    records: Records,
    save_adapter: Annotated[
        Path | None, option("--save-adapter", "PATH", "Also write the LoRA adapters alone.")
    ] = None,
    adapter_format: Annotated[
        Literal["ortgrad", "peft", "onnx"],
        option("--adapter-format", None, "One file, PEFT's folder, or an .onnx_adapter."),
    ] = "ortgrad",
    metrics: Annotated[
        list[str] | None, repeatable("--metric", "NAME", "On the validation data: f1, iou, top5...")
    ] = None,
    accumulate: Annotated[int, option("--accumulate", "N", "Batches for one update.")] = 1,
    ema: Annotated[
        float | None, option("--ema", "DECAY", "Validate and write a moving average of weights.")
    ] = None,
    recompute: Annotated[
        list[str] | None,
        repeatable("--recompute", "auto|GLOB", "Activation checkpointing: nodes to run again."),
    ] = None,
    device: options.Device = "auto",
    tf32: Annotated[
        bool, option("--tf32/--no-tf32", None, "Let CUDA round float32 matmuls. On by default.")
    ] = True,
    cuda_graph: Annotated[
        bool, option("--cuda-graph", None, "Record the step once, and replay it.")
    ] = False,
    threads: Annotated[int | None, option("--threads", "N", "By default, one per core.")] = None,
    custom_ops: options.CustomOps = None,
    kernels: options.Kernels = "auto",
    profile: Annotated[
        bool, option("--profile", None, "Time the first steps, and write a trace beside OUT.")
    ] = False,
    detect_anomaly: Annotated[
        bool, option("--detect-anomaly", None, "Stop at the first NaN, and name its node.")
    ] = False,
    shard: Annotated[
        bool, option("--shard", None, "Under torchrun, divide the optimizer's state among ranks.")
    ] = False,
    rank_timeout: Annotated[
        int, option("--rank-timeout", "SECONDS", "Under torchrun, the wait for a silent rank.")
    ] = 600,
    config: Config = None,
    as_json: options.Json = False,
) -> None:
    """Train a model on data, and write the trained model.

    The status is 1 if training diverges. Under torchrun, all ranks train together.

    \b
    Example:
      ortgrad train model.onnx --data data.npz --loss cross_entropy --epochs 5 -o trained.onnx
    """
    from ortgrad import DivergedError, Trainer
    from ortgrad.callbacks import Profiler
    from ortgrad.model.folder import ModelFolder, check_export
    from ortgrad.optim.privacy import accounting
    from ortgrad.trainer.adapters import check_adapter_path
    from ortgrad.trainer.signals import deferred_signals

    distributed = "RANK" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1"
    is_quiet = distributed and os.environ["RANK"] != "0"
    if is_quiet:  # it would only repeat what rank 0 says
        logging.getLogger("ortgrad").setLevel(logging.ERROR)
    fitting, data_options = run.arguments(out), reading.arguments()
    trace = _beside(out, "trace.json") if profile else None
    if save_adapter and edits.lora is None and not edits.adapter:
        raise OrtgradError("--save-adapter has no adapters to save. Add --lora RANK.")
    _check_records(fitting["checkpoint"], trace, records, is_named=run.checkpoint is not None)
    check_export(model, out)
    if save_adapter:
        check_adapter_path(ModelFolder.find(model), save_adapter, adapter_format)
    profiler = Profiler(trace) if trace else None
    callbacks = [*records.callbacks(), *filter(None, [profiler])]
    label = data_options.get("target")
    optimizer = optimizing.made()
    if optimizer.privacy and edits.head == "auto" and not reading.classes:
        raise OrtgradError("Private training cannot count the data's classes. Give each --class.")
    if optimizer.privacy:
        accounting()  # if it is missing, say so before training
    with Trainer(
        model,
        optimizer=optimizer,
        target=label if isinstance(label, str) else "target",
        metrics=metrics or (),
        accumulate=accumulate,
        ema=ema,
        recompute="auto" if recompute == ["auto"] else recompute,
        device=device,
        tf32=tf32,
        cuda_graph=cuda_graph,
        threads=threads,
        kernels=kernels,
        custom_ops=custom_ops or (),
        profile=profile and not is_quiet,
        detect_anomaly=detect_anomaly,
        distributed=distributed,
        shard=shard,
        rank_timeout=rank_timeout,
        **goal.arguments(),
        **edits.arguments(reading.count_classes),
    ) as trainer:
        if save_adapter:
            trainer.check_adapter_format(adapter_format)
        try:
            history = trainer.fit(reading.data, callbacks=callbacks, **fitting, **data_options)
        except DivergedError as error:
            print(f"Error: {plain(error)}", file=sys.stderr)
            raise typer.Exit(1) from error
        if is_quiet:
            return
        with deferred_signals():  # there may be no checkpoint to fall back on
            trainer.export(out)
            if save_adapter:
                trainer.export_adapter(save_adapter, adapter_format)
        kept = trainer.best_epoch if run.keep_best else None
        result = {
            "output": out,
            "steps": trainer.steps,
            **({"epsilon": trainer.epsilon} if optimizer.privacy else {}),
            **(reported.numbers() if (reported := kept or next(reversed(history), None)) else {}),
            **({"best_epoch": kept.epoch, "best_step": kept.step} if kept else {}),
            **given(classes=trainer.classes, trace=trace),
        }
    times = profiler.milliseconds if profiler else {}
    if as_json:
        epochs = [
            {"epoch": report.epoch, "step": report.step, **report.numbers()} for report in history
        ]
        print_json({**result, "history": epochs, **({"profile": times} if times else {})})
        return
    print_table("Trained", [(name.replace("_", " "), _text(x)) for name, x in result.items()])
    for kind, table in times.items():
        rows = [(f"{ms:9.3f}", name) for name, ms in table.items()][:_PROFILE_ROWS]
        print_table(f"Milliseconds per step, {kind.replace('_', ' ')}", rows)


def _beside(out: Path, ending: str) -> Path:
    """A dot in a folder's name, as in "qwen2.5-tuned", starts no suffix."""
    return out.parent / f"{out.stem if out.suffix.lower() == '.onnx' else out.name}.{ending}"


def _check_records(
    checkpoint: Path, trace: Path | None, records: Records, *, is_named: bool
) -> None:
    """The trace, and a checkpoint that is not named, replace only files of their own kind."""
    from ortgrad.artifacts.checkpoint_file import holds_checkpoint
    from ortgrad.files import check_destination
    from ortgrad.folders import unnamed_file

    check_destination(checkpoint, "checkpoint")
    events = records.tensorboard and records.tensorboard / "events"
    for path in filter(None, [records.log, records.plot, events, trace]):
        check_destination(path)
    if not is_named and checkpoint.exists() and not holds_checkpoint(checkpoint):
        raise unnamed_file(checkpoint)
    if trace and trace.exists() and b'"session_initialization"' not in trace.read_bytes():
        raise unnamed_file(trace)


def _text(value: object) -> str:
    if isinstance(value, list):
        return ", ".join(value)
    return f"{value:.4g}" if isinstance(value, float) else str(value)
