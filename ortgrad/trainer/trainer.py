"""`Trainer`: the public face of this package."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from functools import cache, partial
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

from gradient_builders.catalogue import Rules
from gradient_builders.errors import OrtgradError, quoted
from ortgrad.arguments import check_keywords
from ortgrad.autodiff.options import GradientOptions
from ortgrad.compiler.kernels import Kernels
from ortgrad.compiler.precision import Precision
from ortgrad.data import Dataset
from ortgrad.files import StrPath, check_destination
from ortgrad.generation import Sampling
from ortgrad.graph.collector import collector_paused
from ortgrad.graph.names import Patterns
from ortgrad.graph.normalize import InputShapes
from ortgrad.graph.read import ModelLike
from ortgrad.guard import guarding, innermost, protect
from ortgrad.losses.attach import LossLike
from ortgrad.metrics import MetricLike, as_metrics
from ortgrad.model.edits import Edits, Head, LoRA
from ortgrad.model.folder import save_like
from ortgrad.model.padding import PaddingIdx
from ortgrad.model.repairs import BatchNormMode
from ortgrad.optim import Optimizer
from ortgrad.runtime import Profile, Providers, release_memory, session_options
from ortgrad.settings import Settings, with_options
from ortgrad.step.options import TaskOptions
from ortgrad.step.private import refuse_with_privacy
from ortgrad.step.recipes import OptimizerChoice, Recipe, recipe_for
from ortgrad.step.step import Step
from ortgrad.trainer import checkpoint as checkpoints
from ortgrad.trainer.adapters import AdapterFormat, export_adapter
from ortgrad.trainer.arrays import Arrays, by_name
from ortgrad.trainer.backend import Backend
from ortgrad.trainer.blueprint import Blueprint
from ortgrad.trainer.cached import stepper_for
from ortgrad.trainer.callback import Callback
from ortgrad.trainer.engine import Engine
from ortgrad.trainer.export import Export
from ortgrad.trainer.feeding import Feeder
from ortgrad.trainer.fit import UNTIL_MAX_STEPS, FitOptions, Loop
from ortgrad.trainer.generation import Generation
from ortgrad.trainer.inference import Inference
from ortgrad.trainer.job import following_job, loss_record, with_job
from ortgrad.trainer.per_example import PerExample
from ortgrad.trainer.private import PrivateStepper, epsilon
from ortgrad.trainer.process_group import Distribution, ProcessGroup
from ortgrad.trainer.progress import Report
from ortgrad.trainer.rollouts import for_training
from ortgrad.trainer.run_info import describe_run, plain_options
from ortgrad.trainer.signals import deferred_signals
from ortgrad.trainer.state import State
from ortgrad.trainer.stepper import FINDING_THE_CAUSE
from ortgrad.trainer.summary import Summary, trained_parameters
from ortgrad.trainer.weights import Weights, assign

if TYPE_CHECKING:
    from ortgrad.data.preview import Preview

logger = logging.getLogger("ortgrad")

_PARTS = (
    "_checkpoints _engine _feeder _generation _guard _inference _per_example _state _stepper"
).split()
_NOT_RECORDED = "callbacks", "checkpoint", "checkpoint_every"  # they change no result
_RECORDED_APART = "self", "model", "optimizer", "optimizer_options", "random_seed"


class Trainer:
    """Trains an ONNX model in ONNX Runtime. It belongs to one thread at a time.

    Args:
        model: A file, a folder or its name on the Hugging Face hub, bytes, `onnx.ModelProto` or
            `onnx_ir.Model`. It is not changed.
        loss: A name, one of `ortgrad.losses`, a function, an ONNX model or an output's name. By
            default the one that the model's files name, with its settings, or else cross entropy.
        optimizer: One of `ortgrad.optim`, which is taken as it is, or a name. On a pretrained
            model, a name gets the rate, schedule, clipping and weight decay that suit the job.
        loss_options: Settings for a loss that is given by its name, or for the model's own.
        optimizer_options: Settings for an optimizer that is given by its name, such as "lr". Each
            replaces one of the job's. "schedule" may be a dict of some settings of `Schedule`.
        output: The loss's input, where the model has several outputs.
        target: The label's key in a batch.
        teacher: A frozen model with the same inputs, whose output is the target.
        metrics: What `evaluate` measures beside the loss: names, `ortgrad.metrics`, or functions.
        train: Names or globs of the weights to train. By default, all parameters. New LoRA
            adapters train together with them. If `train` matches an adapter, only matches train.
        freeze: Names or globs of the weights not to train.
        stop, rules, node_rules, input_shapes, padding_idx: As for `gradient_graph`.
        materialize_grads: Give a parameter that the loss does not reach a gradient of zeros, and
            so weight decay. Otherwise it is left alone.
        head: A new output layer.
        lora: Adapters to train in place of the weights, a file from `export_adapter`, or PEFT's
            folder.
        tie, untie, detach: As for `gradient_graph`. By default, as in the source model.
        qat: Quantization-aware training of a QDQ file's integer weights and of its scales.
        train_inputs: Inputs to train as weights, each with its first value or an .npy file.
        new_tokens: Texts to add to the tokenizer as one token each. Their rows in the embedding
            and the last layer train, with LoRA too.
        batch_norm: "update", "frozen", or "auto" for the mode that each layer was exported in.
        dropout: Whether Dropout nodes drop. By default, as each was exported.
        precision: "fp16" or "bf16" for the matmuls of a step. Weights stay in float32. "int8" is
            "bf16" with a frozen base's matmuls in 8-bit integers, on the CPU.
        accumulate: How many batches make one update.
        ema: The decay of a moving average of the parameters, which is then what is evaluated,
            predicted with and exported.
        recompute: Activation checkpointing: "auto", or globs of the nodes to run again.
        device: "cpu", "cuda", "cuda:N" or "auto".
        providers: ONNX Runtime's list of execution providers, to pass on.
        tf32: Whether CUDA may round the factors of float32 matmuls.
        cuda_graph: Record the forward and backward pass for each shape of batch, and replay it.
        threads: By default, one for each core.
        custom_ops: Compiled operator libraries that the model needs.
        kernels: "native" compiles fused kernels, and "portable" runs standard operators alone.
            "auto" is native if a C compiler is at hand, and on CUDA also NVRTC and cuDNN.
        random_seed: Decides the order of the data, dropout and new weights.
        profile: Time each node until `end_profiling`.
        detect_anomaly: Raise `DivergedError` at the first batch whose loss or gradient is not
            finite, and name the node at fault. Each step then copies its gradients to check them.
        distributed: Train together with the other processes that `torchrun` has started.
        shard: Divide the optimizer's state, and the work of the update, among the ranks.
        rank_timeout: How many seconds to wait for a rank that does not answer.
    """

    @collector_paused()
    @guarding()
    def __init__(
        self,
        model: ModelLike,
        loss: LossLike | None = None,
        optimizer: str | Optimizer = "adamw",
        *,
        loss_options: Mapping[str, Any] | None = None,
        optimizer_options: Mapping[str, Any] | None = None,
        output: str | None = None,
        target: str = "target",
        teacher: ModelLike | None = None,
        metrics: Sequence[MetricLike] = (),
        train: Patterns | None = None,
        freeze: Patterns | None = None,
        stop: Patterns = (),
        rules: Rules | None = None,
        node_rules: Rules | None = None,
        input_shapes: InputShapes | None = None,
        padding_idx: PaddingIdx | None = None,
        materialize_grads: bool = False,
        head: Head | None = None,
        lora: LoRA | StrPath | None = None,
        tie: bool | Patterns | None = None,
        untie: bool | Patterns | None = None,
        detach: bool | None = None,
        qat: bool = False,
        train_inputs: Mapping[str, Any] | None = None,
        new_tokens: Sequence[str] = (),
        batch_norm: BatchNormMode = "auto",
        dropout: bool | None = None,
        precision: Precision = "fp32",
        accumulate: int = 1,
        ema: float | None = None,
        recompute: Literal["auto"] | Patterns | None = None,
        device: str = "auto",
        providers: Providers | None = None,
        tf32: bool = True,
        cuda_graph: bool = False,
        threads: int | None = None,
        custom_ops: Sequence[StrPath] = (),
        kernels: Kernels = "auto",
        random_seed: int = 0,
        profile: bool = False,
        detect_anomaly: bool = False,
        distributed: bool = False,
        rank_timeout: int = 600,
        shard: bool = False,
    ) -> None:
        given = {name: x for name, x in locals().items() if name not in _RECORDED_APART}
        self._choice = OptimizerChoice(optimizer, optimizer_options or {})
        privacy, distribution = self._choice.following(Recipe()).privacy, Distribution()
        session = session_options(device, providers, tf32, threads, custom_ops, kernels)
        if distributed:
            refuse_with_privacy(distributed=privacy)
            from ortgrad.trainer.distributed import DataParallel, TorchGroup, local_options
            from ortgrad.trainer.sharded import Sharded

            session = local_options(session, device, providers, tf32)
            # It comes first, so that a later failure reaches the others.
            group = TorchGroup(session.device, rank_timeout)
        backend = Backend(session, cuda_graph)
        self._guard, self._profile, self._detects = innermost(), profile, detect_anomaly
        self._metrics = as_metrics(metrics)
        protect(*session.custom_ops)
        gradients = GradientOptions(
            tie=tie,
            untie=untie,
            detach=detach,
            batch_norm=batch_norm,
            stop=stop,
            rules=rules,
            node_rules=node_rules,
            input_shapes=input_shapes,
            padding_idx=padding_idx,
            target=backend.target,
        )
        edits = Edits(head, lora, random_seed, qat, train_inputs, new_tokens)
        options = TaskOptions(
            output, target, teacher, train, freeze, dropout, precision, edits, gradients
        )
        loaded = Blueprint.load(model, "cross_entropy", options)
        loss, options = following_job(loaded.model, loss, loss_options, options)
        self._blueprint = replace(loaded, loss=loss, options=options)
        task = self._blueprint.task
        named = dict(zip(("loss", "loss_options"), loss_record(loss), strict=True))
        named["metrics"] = [metric.name for metric in self._metrics]
        self._run_options = plain_options({"trainer": given | named})
        # A GPU would wait while the host counts the rows, and only dense gradients are sharded.
        rows = not (backend.target.has_own_memory or (distributed and shard))
        self._new_step = partial(
            Step,
            materialize_grads=materialize_grads,
            accumulate=accumulate,
            recompute=recompute,
            ema=ema,
            prefer_rows=rows,
        )
        self._recipe, self._summary = recipe_for(task, self._choice), Summary()
        step = self._new_step(task, self._choice.following(self._recipe))
        self._feeder = Feeder(task)
        if distributed:
            distribution = (Sharded if shard else DataParallel)(group, self._feeder.batch_fields)
        self._assemble(backend, distribution, step)

    def _assemble(self, backend: Backend, distribution: Distribution, step: Step) -> None:
        group = distribution.group if distribution.is_sharded else ProcessGroup()
        self._state = state = State(step, backend.device, group.rank, group.size)
        self._engine = Engine(state, backend, distribution, profile=self._profile)
        kind = stepper_for(self._engine, detect_anomaly=self._detects)
        kind = PrivateStepper if step.optimizer.privacy else kind
        self._stepper = kind(self._engine, self._feeder, detect_anomaly=self._detects)
        self._make_readers()

    def _make_readers(self) -> None:
        """The parts beside the engine that hold on to the frozen weights."""
        state, backend = self._state, self._engine.backend
        self._inference = Inference(state.step.task, backend, state.for_inference, self._metrics)
        self._generation = Generation(state.step.task, backend, state.for_inference, self._feeder)
        self._feeder.part = for_training(state, backend, self._feeder, self._generation)
        self._checkpoints = checkpoints.Writer(state)
        self._per_example = cache(partial(PerExample, self._engine))

    def __getattr__(self, name: str) -> Any:
        if name in _PARTS:
            raise OrtgradError("This trainer is closed. Make a new one.")
        raise AttributeError(f"'Trainer' object has no attribute {name!r}")

    def step(self, batch: Any) -> float:
        """Train on one batch, and return its loss. One that is not finite changes nothing."""
        return self._loss(is_taken=self._stepper.step(self._stepper.check(batch)))

    def gradients(self, batch: Any) -> Arrays:
        """The first half of a step, which changes nothing: unclipped gradients, and `loss`."""
        self._stepper.compute(self._stepper.check(batch))
        found = self._engine.read_gradients()
        gradients = Arrays({name: found.get(name) for name in self._shapes}, self._shapes)
        gradients.loss = self._state.loss.item()
        return gradients

    def per_example_gradients(self, batch: Any) -> dict[str, Any]:
        """For each parameter an array [rows, *shape]: the gradient of each row's own loss."""
        per_example, arrays = self._per_example(), self._feeder.check(batch)
        self._feeder.check_sizes(arrays)
        return per_example.gradients(arrays)

    def apply_gradients(self, gradients: Any) -> float:
        """The second half of a step, with gradients by name or as one vector. Returns the loss."""
        step = self._state.step
        needed = [*step.dense, *step.sparse]
        self._engine.write_gradients(by_name(gradients, self._shapes, needed))
        return self._loss(is_taken=self._engine.apply())

    def _loss(self, *, is_taken: bool) -> float:
        if not is_taken:
            message = "Skipped a step, because its loss or a gradient is not finite."
            if self._engine.outcome.overflowed:
                message += " That is normal now and then in fp16: the loss scale has been halved."
            else:
                message += f" {FINDING_THE_CAUSE}"
            warnings.warn(message, RuntimeWarning, stacklevel=3)
        return self._engine.outcome.loss

    @property
    def parameters(self) -> Arrays:
        """Copies, by name. Assign one of them, a dict of some, or a vector of all."""
        return Arrays(self._state.read(self._shapes), self._shapes, self._assign)

    @parameters.setter
    def parameters(self, values: Any) -> None:
        self._assign(values)
        if isinstance(values, Arrays) and self._state.step.task.statistics:
            logger.warning(
                "parameters leaves out the running statistics. To copy all, use weights."
            )

    def _assign(self, values: Any) -> None:
        self._state.assign(by_name(values, self._shapes))

    @property
    def weights(self) -> Arrays:
        """As `parameters`, with the running statistics. A frozen weight is found by its name."""
        return Weights(self._state, self._assign_weights)

    @weights.setter
    def weights(self, values: Any) -> None:
        self._assign_weights(values)

    def _assign_weights(self, values: Any) -> None:
        if assign(self._state, values):
            self._engine.reload()
            self._make_readers()

    @property
    def averaged_weights(self) -> Arrays:
        """Copies of `weights`, in which `ema` has put each parameter's moving average."""
        return Arrays(self._state.read_for_inference(), self._state.step.task.shapes)

    @property
    def _shapes(self) -> Mapping[str, tuple[int, ...]]:
        task = self._state.step.task
        return {name: task.shapes[name] for name in task.parameters}

    @property
    def learning_rate(self) -> float:
        """Before the schedule. When it is assigned, all groups keep their proportions."""
        return self._state.learning_rate

    @learning_rate.setter
    def learning_rate(self, rate: float) -> None:
        self._state.learning_rate = rate

    @property
    def loss_scale(self) -> float:
        """What the loss is multiplied by at present, where a step runs in float16. Otherwise 1."""
        return self._state.loss_scale

    @property
    def steps(self) -> int:
        """The number of updates so far."""
        return self._state.steps

    @property
    def epsilon(self) -> float:
        """What the steps so far have spent, at the `delta` of `privacy`. Without it, infinity."""
        return epsilon(self._state)

    @property
    def rank(self) -> int:
        """This process's number in distributed training. Only rank 0 writes files."""
        return self._engine.group.rank

    @property
    def unreached(self) -> list[str]:
        """The parameters that are left alone, because the loss does not depend on them."""
        return list(self._state.step.unreached)

    @property
    def history(self) -> list[Report]:
        """A report for each epoch of the latest run of `fit`, and each validation within one."""
        return list(self._state.progress.history)

    @property
    def best_epoch(self) -> Report | None:
        """The one of `history` that did best on the validation data."""
        return self._state.progress.best

    @property
    def summary(self) -> Summary:
        """Of the latest `fit`: `job`, `trained_parameters`, `initial_loss`, `tokens_per_second`."""
        return replace(self._summary)

    @property
    def classes(self) -> list[str] | None:
        """The label of each class, if the data named them."""
        classes = self._feeder.settings.classes
        return None if classes is None else list(classes)

    @property
    def run_info(self) -> dict[str, Any]:
        """The "options", "random_seed" and "versions" that logs and exports record."""
        optimizer = plain_options({"optimizer": self._state.step.optimizer})
        options = deepcopy(self._run_options) | optimizer
        options["optimizer"]["lr"] = self.learning_rate  # a checkpoint's replaces the optimizer's
        return describe_run(options, self._state.seed)

    def _settings(self) -> Settings:
        """Those that an export carries."""
        settings = with_job(self._feeder.settings, self._state.step.task, self._metrics)
        return replace(settings, run=self.run_info)

    def fit(
        self,
        data: Any,
        epochs: int | None = None,
        batch_size: int | None = None,
        *,
        batch_tokens: int | None = None,
        validation: Any = None,
        validate_every: int | None = None,
        shuffle: bool = True,
        max_steps: int | None = None,
        monitor: str | None = None,
        patience: int | None = None,
        keep_best: bool = False,
        callbacks: Sequence[Callback] = (),
        checkpoint: StrPath | None = None,
        checkpoint_every: int | None = None,
        resume: bool = False,
        export: Export | StrPath | None = None,
        **data_options: Any,
    ) -> list[Report]:
        """Train for some epochs, or finish a run that was cut short. Returns `history`.

        Args:
            data: Arrays, a data frame, a map-style dataset, an iterable of batches, or a path.
            epochs: By default one, or as many as `max_steps` needs.
            batch_size: By default the model's fixed size, or the job's, or else 32.
            batch_tokens: The most tokens in a batch, padding included. A longer example is a batch
                of its own. Without `batch_size`, a batch has as many examples as fit.
            validation: More data, or the fraction of `data` to hold out. By default the validation
                split, if `data` is a folder of splits.
            validate_every: Validate after this many steps and at the end, not after each epoch.
            max_steps: Stop when `steps` has reached this.
            monitor: The loss or the metric that says, on the validation data, which epoch is best.
                By default the loss, or under GRPO the reward.
            patience: Stop after this many validations without a better one.
            keep_best: End with the best epoch's weights.
            checkpoint: Saved after each epoch, at the end, and on Ctrl-C and SIGTERM.
            checkpoint_every: Save after this many steps instead. With 0, only on a signal.
            resume: Go on from `checkpoint` if it exists, until its run has had `epochs` in all.
            export: Where to write the trained model. A bad path is refused before training.
            data_options: How to read files, as docs/data.md lists. Later calls remember them.
        """
        feeder = self._feeder
        check_keywords(self.fit, data_options, vars(feeder.options))
        if epochs is None:
            epochs = 1 if max_steps is None else UNTIL_MAX_STEPS
        options = FitOptions(
            epochs=epochs,
            batch_size=batch_size,
            batch_tokens=batch_tokens,
            validate_every=validate_every,
            shuffle=shuffle,
            max_steps=max_steps,
            monitor=monitor or self._state.step.task.objective.monitor,
            patience=patience,
            keep_best=keep_best,
            callbacks=callbacks,
            checkpoint=checkpoint,
            checkpoint_every=checkpoint_every,
        )
        planned = {
            "epochs": None if epochs == UNTIL_MAX_STEPS else epochs,
            "validation": validation,
        }
        export = export if isinstance(export, Export | None) else Export(export)
        # Callbacks run outside the guard, since what they read is no input of this run.
        with guarding(self._guard), guarding() as run_guard:
            if checkpoint is not None:
                check_destination(checkpoint, "checkpoint")
            for path in (path for callback in callbacks for path in callback.output_files):
                check_destination(path)
            if export:
                export.check(self._state)
            resumed = resume and self._resume(checkpoint)
            data, split = feeder.splits(data, validation, data_options)
            holds_out, validation = split is not validation or isinstance(split, Real), split
            rows = self._open(data, data_options, trains=True)
            known = replace(feeder.options, **data_options)
            self._stepper.check_data(known, rows.options, holds_out=holds_out)
            feeder.options = rows.options
            if isinstance(validation, Real):
                rows, validation = rows.split(float(validation), self._state.seed)
            elif validation is not None:
                validation = self._open(validation, {})
        if max_steps and self.steps >= max_steps and not resumed:
            raise OrtgradError(
                f"This trainer has made {self.steps} steps already, and max_steps counts those. "
                f"To train {max_steps} more, give max_steps={self.steps + max_steps}."
            )
        options = self._with_batches(options, rows, resumed=resumed)
        rows = feeder.for_tokens(rows) if options.batch_tokens else rows
        planned = {n: x for n, x in vars(options).items() if n not in _NOT_RECORDED} | planned
        read_with = self._run_options.get("data", {}) | data_options  # as the feeder remembers them
        self._run_options |= plain_options({"fit": planned, "data": read_with})
        self._state.begin_run(rows.rows, epochs, resumed=resumed)
        higher_is_better = self._inference.higher_is_better
        stepper, rows = self._stepper.for_run(rows, options.most_rows, epochs, max_steps)
        self._summary = Summary(self._recipe.job, trained_parameters(self._state.step))
        Loop(self, stepper, rows, validation, options, higher_is_better, self._summary).run()
        if export:
            with guarding(run_guard), deferred_signals():  # there may be no checkpoint
                self.export(export.path)
                if export.adapter is not None:
                    self.export_adapter(export.adapter, export.adapter_format)
        return self.history

    def _with_batches(self, options: FitOptions, data: Dataset, *, resumed: bool) -> FitOptions:
        """The user's limits on a batch, or those of the run that is resumed, or the recipe's."""
        feeder, recipe, past = self._feeder, self._recipe, self._state.progress
        ranks, counts_tokens = self._engine.group.size, feeder.can_size_in_tokens(data)
        if options.batch_tokens:
            refuse_with_privacy(batch_tokens=self._state.step.optimizer.privacy)
            if not counts_tokens:
                raise OrtgradError(
                    "batch_tokens (--batch-tokens) needs texts or token ids, in a file, a table or "
                    "arrays, and a model that takes input_ids in batches of any size. Give "
                    "batch_size instead."
                )
            return options
        if options.batch_size or feeder.fixed_size or not recipe.batch_size:
            return replace(options, batch_size=feeder.batch_size(options.batch_size, ranks))
        size = recipe.batch_size * ranks
        tokens = recipe.batch_tokens and recipe.batch_tokens * ranks
        if resumed and past.batch_size:
            size, tokens = past.batch_size, past.batch_tokens
        if not counts_tokens:
            return replace(options, batch_size=size)
        return replace(options, batch_size=None if size == tokens else size, batch_tokens=tokens)

    def _open(self, data: Any, data_options: Mapping[str, Any], *, trains: bool = False) -> Dataset:
        feeder = self._feeder
        rows = feeder.open(data, data_options, trains=trains)
        self._inference.check_data(rows)
        if rows.is_packed and rows is not data:
            from ortgrad.trainer.packing import require_separation

            require_separation(
                feeder.fields, lambda batch: self._inference.predict([feeder.filled(batch)])
            )
        return rows

    def preview(self, data: Any, index: int = 0, **data_options: Any) -> Preview:
        """One example of a language model's data, with the tokens that the loss covers."""
        check_keywords(self.preview, data_options, vars(self._feeder.options))
        with guarding(self._guard):
            return self._feeder.preview(data, index, data_options)

    def _resume(self, checkpoint: StrPath | None) -> bool:
        if checkpoint is None:
            raise OrtgradError("resume needs a file to go on from. Give checkpoint.")
        exists = Path(checkpoint).exists()
        self._engine.group.barrier(f"resuming {'from a' if exists else 'without a'} checkpoint")
        if not exists:
            logger.warning("There is no %s yet, so the run starts afresh.", quoted(checkpoint))
            return False
        self.load_checkpoint(checkpoint)
        logger.info("Resuming at step %d.", self.steps)
        return True

    def evaluate(
        self,
        data: Any,
        batch_size: int | None = None,
        *,
        batch_tokens: int | None = None,
        **data_options: Any,
    ) -> dict[str, float]:
        """The loss and its metrics, such as "accuracy", over all of `data`, in inference mode."""
        check_keywords(self.evaluate, data_options, vars(self._feeder.options))
        with guarding(self._guard):
            rows = self._open(data, data_options)
        group = self._engine.group
        if self._inference.retrieval:  # every rank needs all documents, in batches of its own size
            size, tokens = (n and -(-n // group.size) for n in (batch_size, batch_tokens))
            return self._inference.retrieve(self._feeder, rows, size, tokens)
        batches = self._feeder.batches(
            rows, batch_size, group, self._inference.may_reorder, batch_tokens
        )
        judge = self._inference.judge(self._generation, data_options)
        return self._inference.evaluate(batches, group, rows.options.classes, judge=judge)

    def predict(
        self, inputs: Any, batch_size: int | None = None, **data_options: Any
    ) -> dict[str, Any]:
        """The model's outputs, in inference mode. Arrays are one batch, without `batch_size`.

        Batches of different lengths are joined with zeros, on the side that the tokenizer pads.
        """
        check_keywords(self.predict, data_options, vars(self._feeder.options))
        with guarding(self._guard):
            batches = self._feeder.input_batches(inputs, batch_size, data_options)

        def pads_left() -> bool:
            text = with_options(self._feeder.settings, data_options).text
            has_decoder = "decoder_input_ids" in self._state.step.task.model.inputs
            pads_right = has_decoder or any(field.pads_right for field in self._feeder.fields)
            return text.padding_side == "left" and not pads_right

        return self._inference.predict(batches, cache(pads_left))

    def generate(
        self,
        prompts: Any,
        max_new_tokens: int = 64,
        temperature: float = 0.0,
        *,
        top_k: int | None = None,
        top_p: float = 1.0,
        repetition_penalty: float | None = None,
        seed: int | None = None,
        batch_size: int | None = None,
        **data_options: Any,
    ) -> list[str]:
        """A text for each prompt, written with the weights that `predict` uses.

        Args:
            prompts: Texts, which are continued, or lists of messages, which are answered. An
                encoder-decoder takes whatever `predict` does, such as texts or audio files.
            max_new_tokens, temperature, top_k, top_p, repetition_penalty: As for `Sampling`.
            seed: The same one samples the same texts. By default, each call takes the next of a
                series that `random_seed` decides.
            batch_size: How many prompts share a step. By default 16.
        """
        check_keywords(self.generate, data_options, vars(self._feeder.options))
        sampling = Sampling(max_new_tokens, temperature, top_k, top_p, repetition_penalty)
        with guarding(self._guard):
            return self._generation.texts(prompts, sampling, seed, batch_size, data_options)

    def save_checkpoint(self, path: StrPath) -> None:
        """With `shard`, every rank must call it."""
        if self._state.held and self._engine.group.size > 1:
            raise OrtgradError(
                "Each rank holds batches for the next update, and a checkpoint could keep only "
                "those of rank 0. Save when steps has just gone up."
            )
        gathered = self._engine.distribution.gather_state()
        if not self.rank:
            with guarding(self._guard):
                options, settings = self._feeder.options, self._settings()
                self._checkpoints.save(path, options, settings, self._recipe, gathered)

    def load_checkpoint(self, path: StrPath) -> None:
        self._engine.group.barrier("load_checkpoint")  # rank 0 may still be writing it
        with guarding(self._guard), checkpoints.reading(path) as checkpoint:
            step, optimizer = self._state.step, self._choice.following(checkpoint.recipe)
            if replace(optimizer, lr=step.optimizer.lr) != step.optimizer:  # the rate is state
                step = self._new_step(step.task, optimizer)
            self._blueprint, step = checkpoint.fitting(self._blueprint, step)
            self._recipe = checkpoint.recipe
            if step is not self._state.step:
                self._assemble(self._engine.backend, self._engine.distribution, step)
            self._feeder.options = checkpoint.restore(self._state)
        self._engine.forget_batch()

    def export(self, path: StrPath) -> None:
        """Write the user's own model with the new weights, adapters merged, in inference mode.

        A model that came as a folder is written as one, unless `path` ends in ".onnx".
        """
        if self.rank:
            return
        task = self._state.step.task
        model = task.edited.exported(self._state.read_for_inference(copy=False))
        with guarding(self._guard):
            save_like(task.edited.folder, model, path, self._settings())

    def export_adapter(self, path: StrPath, format: AdapterFormat = "ortgrad") -> None:
        """Write only the LoRA adapters, and what trains beside them.

        Args:
            format: "ortgrad" is one file and "peft" is PEFT's folder, and `lora=path` applies
                either again. "onnx" is an .onnx_adapter, beside a base model that takes it.
        """
        if self.rank:
            return
        model, weights = self._state.step.task.edited, self._state.read_for_inference(copy=False)
        with guarding(self._guard):
            export_adapter(model, weights, path, format, self._settings())

    def end_profiling(self) -> Profile:
        """Where the time of the steps went. The first, which allocates memory, is left out."""
        with guarding(self._guard):
            return self._engine.end_profiling()

    def close(self) -> None:
        """Give back the memory and the threads."""
        if "_engine" in vars(self):
            self._engine.backend.close()
            self._engine.group.close()
            vars(self).clear()
            release_memory()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
