"""The options that say what to train and how, as `train`, `convert` and `export` share them."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import ortgrad
from ortgrad import OrtgradError
from ortgrad.cli import options
from ortgrad.cli.functions import function_in
from ortgrad.cli.groups import OptionGroup, flag, given, option
from ortgrad.cli.settings import check_keys, settings


class EditOptions(OptionGroup):
    """Changes to the model."""

    head: str | None = option("N|auto", "A new output layer for N classes, or for the data's.")
    head_on: str | None = option("NAME", "The tensor that the new head reads.")
    pooling: str | None = option("KIND", "Before the new head: mean, first, last, max or none.")
    lora: int | None = option("RANK", "Train new LoRA adapters of this rank.")
    lora_alpha: float | None = option("X", "LoRA's alpha. By default the rank.")
    lora_targets: list[str] | None = option("GLOB", "The layers that get LoRA adapters.")
    lora_option: list[str] | None = option(
        "KEY=VALUE", 'Any setting of LoRA: dora=true, or modules_to_save=["lm_head"].'
    )
    adapter: Path | None = option("PATH", "Start from saved LoRA adapters, or PEFT's folder.")
    new_token: list[str] | None = option("TEXT", "Add a token to the vocabulary, and train it.")
    qat: bool | None = flag("--qat", "Quantization-aware training of a QDQ model.")
    train_input: list[str] | None = option("NAME=FILE.npy", "Train an input, from this value.")

    def keywords(self, count_classes: Callable[[], int] | None = None) -> dict[str, Any]:
        inputs = dict(map(_named_file, self.train_input or ()))
        lora = self._lora()
        chosen = given(head=self._head(count_classes), lora=lora, qat=self.qat, train_inputs=inputs)
        return chosen | given(new_tokens=self.new_token)

    def _head(self, count_classes: Callable[[], int] | None) -> "ortgrad.Head | None":
        chosen = given(on=self.head_on, pooling=self.pooling)
        if self.head is None:
            if chosen:
                raise OrtgradError("--head-on and --pooling are for a new head. Add --head N.")
            return None
        if self.head == "auto" and count_classes:
            return ortgrad.Head(count_classes(), **chosen)
        if not self.head.isdecimal():
            raise OrtgradError(f'--head is "{self.head}". Give the number of classes.')
        return ortgrad.Head(int(self.head), **chosen)

    def _lora(self) -> "ortgrad.LoRA | Path | None":
        chosen = settings(self.lora_option, "--lora-option")
        known = inspect.signature(ortgrad.LoRA).parameters
        check_keys(chosen, [name for name in known if name != "rank"], "setting of LoRA")
        chosen |= given(alpha=self.lora_alpha, targets=self.lora_targets)
        if self.lora is None:
            if chosen:
                raise OrtgradError("The --lora-* options are for LoRA. Add --lora RANK.")
            return self.adapter
        if self.adapter:
            raise OrtgradError("--adapter brings its own adapters. Leave out --lora.")
        return ortgrad.LoRA(self.lora, **chosen)


def _named_file(text: str) -> tuple[str, Path]:
    name, equals, file = text.partition("=")
    if not equals:
        raise OrtgradError(f'--train-input "{text}" has no file. Write it as style=a.npy.')
    return name, Path(file)


class LossOptions(OptionGroup):
    """The loss."""

    loss: str | None = option(
        "NAME",
        "cross_entropy, soft_cross_entropy, causal_lm, bce_with_logits, mse, l1, "
        "huber, kl_div, dice, focal, ctc, contrastive, multiple_negatives, cosine_similarity, "
        "triplet, dpo, grpo, bradley_terry, an ONNX file or an output of the model. By default the "
        "model's own, if its files name one and the command is not convert, and otherwise "
        "cross_entropy.",
    )
    label_smoothing: float | None = option("X", "Label smoothing, for cross entropy.")
    loss_option: list[str] | None = option("KEY=VALUE", "Any setting of the loss: weight=[1,5].")
    reward: list[str] | None = option("FILE.py:FUNCTION", "A reward function. It implies grpo.")
    output: str | None = options.OUTPUT
    teacher: str | None = option("MODEL", "A frozen model whose output is the target.")

    def keywords(self) -> dict[str, Any]:
        chosen = settings(self.loss_option, "--loss-option")
        chosen |= given(label_smoothing=self.label_smoothing)
        loss = self.loss
        if self.reward:
            chosen["reward"] = [function_in(name, "--reward") for name in self.reward]
            loss = loss or "grpo"
        return given(loss=loss, loss_options=chosen, output=self.output, teacher=self.teacher)

    def for_convert(self) -> dict[str, Any]:
        keywords: dict[str, Any] = {"loss": "cross_entropy"} | self.keywords()
        if chosen := keywords.pop("loss_options", None):
            keywords["loss"] = ortgrad.losses.by_name(keywords["loss"], **chosen)
        return keywords


class StepOptions(OptionGroup):
    """The training step."""

    train: list[str] | None = option("GLOB", "Weights to train. By default all parameters.")
    freeze: list[str] | None = option("GLOB", "Weights not to train.")
    materialize_grads: bool | None = flag(
        "--materialize-grads", "Apply weight decay to parameters that the loss does not reach."
    )
    dropout: bool | None = flag("--dropout/--no-dropout", "Apply dropout. By default as exported.")
    precision: str | None = option(
        "NAME",
        "fp32 (the default), or mixed precision: fp16, bf16, or int8, which is bf16 with a frozen "
        "base's matmuls in 8-bit integers.",
    )
    accumulate: int | None = option("N", "Accumulate the gradients of N batches for each update.")
    ema: float | None = option("DECAY", "Validate and export a moving average of the weights.")
    random_seed: int | None = option("N", "The seed of the data's order, dropout and new weights.")


class PrivacyOptions(OptionGroup):
    """Differential privacy."""

    epsilon: float | None = option("X", "Train with DP-SGD, within this privacy budget.")
    noise_multiplier: float | None = option("X", "Train with DP-SGD, with this much noise.")
    accountant: Literal["pld", "rdp"] | None = option(
        None, "The privacy accountant. By default the tighter one, pld."
    )
    privacy_option: list[str] | None = option("KEY=VALUE", "Any setting of DP-SGD: delta=1e-5.")

    def privacy(self) -> "ortgrad.optim.Privacy | None":
        chosen = settings(self.privacy_option, "--privacy-option")
        check_keys(
            chosen, inspect.signature(ortgrad.optim.Privacy).parameters, "setting of Privacy"
        )
        chosen |= given(
            epsilon=self.epsilon, noise_multiplier=self.noise_multiplier, accountant=self.accountant
        )
        return ortgrad.optim.Privacy(**chosen) if chosen else None


class OptimizerOptions(PrivacyOptions):
    """The optimizer."""

    optimizer: str = option(
        "NAME",
        "adamw (the default), adam, sgd, rmsprop, adagrad, adafactor, lion or sparse_adam.",
        default="adamw",
    )
    lr: float | None = option("X", "The learning rate. By default one that suits the job.")
    weight_decay: float | None = option(
        "X", "Weight decay. By default the job's or the optimizer's."
    )
    momentum: float | None = option("X", "The momentum of sgd and rmsprop.")
    optimizer_option: list[str] | None = option(
        "KEY=VALUE", "Any setting of the optimizer: betas=[0.9,0.95]."
    )
    group: list[str] | None = option(
        "GLOB:KEY=VALUE", "A setting of the optimizer for some parameters: *.bias:lr=0.1."
    )
    schedule: str | None = option("KIND", "The learning rate's decay: linear, cosine or constant.")
    warmup_steps: int | None = option("N", "Raise the learning rate from 0 over N steps.")
    warmup_ratio: float | None = option("X", "Raise the learning rate over this share of the run.")
    total_steps: int | None = option("N", "The schedule's last step. By default the run's.")
    clip_norm: float | None = option("X", "Clip the global norm of the gradients to X. 0 is off.")
    clip_value: float | None = option("X", "Clip each element of the gradients to [-X, X].")

    def keywords(self) -> dict[str, Any]:
        groups: dict[str, dict[str, Any]] = {}
        for text in self.group or ():
            glob, colon, setting = text.rpartition(":")
            if not colon:
                raise OrtgradError(f'--group "{text}" has no glob. Write it as *.bias:lr=0.1.')
            groups.setdefault(glob, {}).update(settings([setting], "--group"))
        timing = given(
            decay=self.schedule,
            warmup_steps=self.warmup_steps,
            warmup_ratio=self.warmup_ratio,
            total_steps=self.total_steps,
        )
        chosen = settings(self.optimizer_option, "--optimizer-option") | given(
            lr=self.lr,
            weight_decay=self.weight_decay,
            momentum=self.momentum,
            clip_norm=self.clip_norm,
            clip_value=self.clip_value,
            groups=groups,
            schedule=timing,
            privacy=self.privacy(),
        )
        if self.clip_norm == 0:
            chosen["clip_norm"] = None
        return {"optimizer": self.optimizer, "optimizer_options": chosen}
