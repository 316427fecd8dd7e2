"""The options that say what to train and how, as `train`, `convert` and `export` share them."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from gradient_builders.errors import OrtgradError, quoted
from ortgrad.cli import options
from ortgrad.cli import repair_options as repairs
from ortgrad.cli.groups import option, settings
from ortgrad.cli.options import repeatable


def given(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


@dataclass
class Edits:
    head: Annotated[
        str | None,
        option("--head", "N|auto", "A new output layer for N classes, or for those of the data."),
    ] = None
    head_on: Annotated[str | None, option("--head-on", "NAME", "The tensor that it reads.")] = None
    pooling: Annotated[
        str | None, option("--pooling", "KIND", "Before the head: mean, first, max or none.")
    ] = None
    lora: Annotated[int | None, option("--lora", "RANK", "Train LoRA adapters.")] = None
    lora_alpha: Annotated[float | None, option("--lora-alpha", "X", "Their scale.")] = None
    lora_targets: Annotated[
        list[str] | None, repeatable("--lora-targets", "GLOB", "Where they go.")
    ] = None
    lora_option: Annotated[
        list[str] | None,
        repeatable("--lora-option", "KEY=VALUE", "dropout=0.1, rslora=true or dora=true."),
    ] = None
    adapter: Annotated[
        Path | None, option("--adapter", "PATH", "Start from saved adapters, or PEFT's folder.")
    ] = None
    tie: repairs.Tie = None
    untie: repairs.Untie = None
    input_shape: options.InputShape = None
    qat: Annotated[
        bool, option("--qat", None, "Train a QDQ file's integer weights and its scales.")
    ] = False
    train_input: Annotated[
        list[str] | None,
        repeatable("--train-input", "NAME=FILE.npy", "Train an input, from this first value."),
    ] = None

    def arguments(self, count_classes: Callable[[], int] | None = None) -> dict[str, Any]:
        from ortgrad import Head, LoRA
        from ortgrad.graph.names import select

        head_options = given(on=self.head_on, pooling=self.pooling)
        lora_options = given(alpha=self.lora_alpha, targets=self.lora_targets or None)
        lora_options |= (more := settings(self.lora_option, "--lora-option"))
        select(more, ("dropout", "rslora", "dora"), "setting of LoRA", globs_over=())
        if head_options and self.head is None:
            raise OrtgradError("--head-on and --pooling are for a new head. Add --head N.")
        if lora_options and self.lora is None:
            raise OrtgradError("The --lora-* options are for LoRA. Add --lora RANK.")
        if self.adapter and self.lora is not None:
            raise OrtgradError("--adapter brings its own adapters. Leave out --lora.")
        head = None
        if self.head == "auto" and count_classes:
            head = Head(count_classes(), **head_options)
        elif self.head is not None:
            if not self.head.isdecimal():
                raise OrtgradError(f"--head is {quoted(self.head)}. Give the number of classes.")
            head = Head(int(self.head), **head_options)
        return {
            "head": head,
            "lora": self.adapter if self.lora is None else LoRA(self.lora, **lora_options),
            "tie": self.tie,
            "untie": self.untie,
            "qat": self.qat,
            "train_inputs": dict(map(_named_file, self.train_input)) if self.train_input else None,
            "input_shapes": options.input_shapes(self.input_shape),
        }


def _named_file(text: str) -> tuple[str, Path]:
    name, equals, file = text.partition("=")
    if not equals:
        raise OrtgradError(f"--train-input {quoted(text)} has no file. Write it as style=a.npy.")
    return name, Path(file)


@dataclass
class Goal:
    loss: Annotated[
        str,
        option(
            "--loss",
            "NAME",
            "cross_entropy (the default), soft_cross_entropy, causal_lm, bce_with_logits, mse, l1, "
            "huber, kl_div, dice, focal, ctc, contrastive, multiple_negatives, cosine_similarity, "
            "triplet, an ONNX file or an output of the model.",
        ),
    ] = "cross_entropy"
    label_smoothing: Annotated[
        float | None, option("--label-smoothing", "X", "For cross entropy.")
    ] = None
    loss_option: Annotated[
        list[str] | None,
        repeatable("--loss-option", "KEY=VALUE", "Any setting of the loss: weight=[1,5]."),
    ] = None
    output_name: Annotated[str | None, option("--output-name", "NAME", "The loss's input.")] = None
    teacher: Annotated[
        Path | None, option("--teacher", "MODEL", "A frozen model whose output is the target.")
    ] = None
    train: Annotated[
        list[str] | None,
        repeatable("--train", "GLOB", "What to train. By default, all parameters."),
    ] = None
    freeze: Annotated[list[str] | None, repeatable("--freeze", "GLOB", "What not to train.")] = None
    stop: options.Stop = None
    detach: repairs.Detach = None
    padding_idx: options.PaddingIdx = None
    rules: options.Rules = None
    materialize_grads: Annotated[
        bool, option("--materialize-grads", None, "Decay parameters that the loss does not reach.")
    ] = False
    batch_norm: repairs.BatchNorm = "auto"
    dropout: Annotated[
        bool | None, option("--dropout/--no-dropout", None, "By default, as exported.")
    ] = None
    precision: Annotated[
        str,
        option("--precision", "NAME", "fp32 (the default), or mixed: fp16 or bf16."),
    ] = "fp32"
    random_seed: Annotated[
        int, option("--random-seed", "N", "For the data's order, dropout and new weights.")
    ] = 0

    def arguments(self) -> dict[str, Any]:
        return {
            "loss": self._loss(),
            "output": self.output_name,
            "teacher": self.teacher,
            "train": self.train or None,
            "freeze": self.freeze,
            "stop": self.stop or (),
            "detach": self.detach,
            "padding_idx": options.padding_idx(self.padding_idx),
            "materialize_grads": self.materialize_grads,
            "batch_norm": self.batch_norm,
            "dropout": self.dropout,
            "precision": self.precision,
            "random_seed": self.random_seed,
        }

    def _loss(self) -> Any:
        from ortgrad.graph.names import select
        from ortgrad.losses.attach import BY_NAME

        changes = settings(self.loss_option, "--loss-option")
        changes |= given(label_smoothing=self.label_smoothing)
        if not changes:
            return self.loss
        make = BY_NAME[select(self.loss, BY_NAME, "loss that has settings", globs_over=())[0]]
        known = inspect.signature(make).parameters
        select(changes, known, f"setting of {self.loss}", globs_over=())
        try:
            return make(**changes)
        except (TypeError, ValueError) as error:
            raise OrtgradError(f"{self.loss} cannot take {quoted(changes)}: {error}.") from error


@dataclass
class Optimizing:
    optimizer: Annotated[
        str,
        option(
            "--optimizer",
            "NAME",
            "adamw (the default), adam, sgd, rmsprop, adagrad, lion or sparse_adam.",
        ),
    ] = "adamw"
    lr: Annotated[float | None, option("--lr", "X", "By default, as in PyTorch.")] = None
    weight_decay: Annotated[float | None, option("--weight-decay", "X", "Likewise.")] = None
    momentum: Annotated[float | None, option("--momentum", "X", "For sgd and rmsprop.")] = None
    optimizer_option: Annotated[
        list[str] | None,
        repeatable("--optimizer-option", "KEY=VALUE", "Any other setting: betas=[0.9,0.95]."),
    ] = None
    group: Annotated[
        list[str] | None,
        repeatable("--group", "GLOB:KEY=VALUE", "A setting for some parameters: *.bias:lr=0.1."),
    ] = None
    schedule: Annotated[
        str | None, option("--schedule", "KIND", "How the rate falls to 0: linear or cosine.")
    ] = None
    warmup_steps: Annotated[
        int | None, option("--warmup-steps", "N", "Over which the rate rises from 0.")
    ] = None
    total_steps: Annotated[int | None, option("--total-steps", "N", "Where the schedule ends.")] = (
        None
    )
    clip_norm: Annotated[float | None, option("--clip-norm", "X", "Of all gradients.")] = None
    clip_value: Annotated[float | None, option("--clip-value", "X", "Of each element.")] = None
    epsilon: Annotated[
        float | None, option("--epsilon", "X", "Train privately, within this budget.")
    ] = None
    noise_multiplier: Annotated[
        float | None, option("--noise-multiplier", "X", "Train privately, with this much noise.")
    ] = None
    accountant: Annotated[
        Literal["pld", "rdp"] | None, option("--accountant", None, "By default the tighter, pld.")
    ] = None
    privacy_option: Annotated[
        list[str] | None,
        repeatable("--privacy-option", "KEY=VALUE", "max_grad_norm=1.0, delta=1e-5..."),
    ] = None

    def made(self) -> Any:
        from ortgrad.optim import Schedule, as_optimizer

        groups: dict[str, dict[str, Any]] = {}
        for text in self.group or ():
            glob, colon, setting = text.rpartition(":")
            if not colon:
                raise OrtgradError(
                    f"--group {quoted(text)} has no glob. Write it as *.bias:lr=0.1."
                )
            groups.setdefault(glob, {}).update(settings([setting], "--group"))
        timing = given(
            decay=self.schedule, warmup_steps=self.warmup_steps, total_steps=self.total_steps
        )
        changes = given(
            lr=self.lr,
            weight_decay=self.weight_decay,
            momentum=self.momentum,
            clip_norm=self.clip_norm,
            clip_value=self.clip_value,
            groups=groups,
            schedule=Schedule(**timing) if timing else None,
            privacy=self._privacy(),
        )
        others = settings(self.optimizer_option, "--optimizer-option")
        return as_optimizer(self.optimizer).changed(others | changes)

    def _privacy(self) -> Any:
        from ortgrad.graph.names import select
        from ortgrad.optim import Privacy

        chosen = settings(self.privacy_option, "--privacy-option")
        select(chosen, inspect.signature(Privacy).parameters, "setting of Privacy", globs_over=())
        chosen |= given(
            epsilon=self.epsilon, noise_multiplier=self.noise_multiplier, accountant=self.accountant
        )
        return Privacy(**chosen) if chosen else None
