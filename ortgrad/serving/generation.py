"""`generate`: the text that a model writes for each prompt."""

from collections.abc import Iterator, Sequence
from inspect import signature
from typing import Any

from ortgrad.arguments import check_keywords
from ortgrad.compiler.kernels import Kernels
from ortgrad.files import StrPath
from ortgrad.generation import Sampling
from ortgrad.graph.collector import collector_paused
from ortgrad.graph.normalize import InputShapes
from ortgrad.graph.read import ModelLike
from ortgrad.guard import guarding, innermost
from ortgrad.runtime import Providers, session_options
from ortgrad.serving.loss import NoLoss
from ortgrad.serving.served import DATA_OPTIONS, FrozenTask, load_served
from ortgrad.trainer.backend import Backend
from ortgrad.trainer.feeding import Feeder
from ortgrad.trainer.generation import Generation

_GREEDY = Sampling()


class TextGenerator:
    """Loads a language model or an encoder-decoder once, to generate with it again and again.

    Args:
        model: A file or a folder, bytes, `onnx.ModelProto` or `onnx_ir.Model`.
        output: The logits, where the model has several outputs and none is called so.
        batch_size: How many prompts share a step. By default 16.
        lora: Adapters to apply: a file from `export_adapter`, or PEFT's folder.
        input_shapes, device, providers, threads, custom_ops, kernels: As for `Trainer`.
        data_options: Such as `tokenizer`, `chat_template`, `stop_tokens` or `decoder_start`.
    """

    @collector_paused()
    @guarding()
    def __init__(
        self,
        model: ModelLike,
        *,
        output: str | None = None,
        batch_size: int | None = None,
        lora: StrPath | None = None,
        input_shapes: InputShapes | None = None,
        device: str = "auto",
        providers: Providers | None = None,
        threads: int | None = None,
        custom_ops: Sequence[StrPath] = (),
        kernels: Kernels = "auto",
        **data_options: Any,
    ) -> None:
        check_keywords(TextGenerator, data_options, DATA_OPTIONS)
        self._guard, self._options, self._batch_size = innermost(), data_options, batch_size
        backend = Backend(session_options(device, providers, True, threads, custom_ops, kernels))
        edited, options = load_served(model, backend, output, lora, input_shapes)
        task = FrozenTask(edited, NoLoss(), options)
        self._generation = Generation(task, backend, {}, Feeder(task))

    @property
    def chats(self) -> bool:
        """Whether the model answers messages, for which it needs a chat template."""
        text = self._generation.codec(self._options).settings.text
        return bool(text.chat_templates) and not self._generation.has_encoder

    def __call__(
        self, prompts: Any, sampling: Sampling = _GREEDY, seed: int | None = None
    ) -> list[str]:
        """A text for each prompt. `Trainer.generate` describes the prompts and the seed."""
        with guarding(self._guard):
            return self._generation.texts(prompts, sampling, seed, self._batch_size, self._options)

    def stream(
        self, prompt: Any, sampling: Sampling = _GREEDY, seed: int | None = None
    ) -> Iterator[str]:
        """The text for one prompt as it is written, in pieces of whole characters."""
        with guarding(self._guard):
            return self._generation.stream(prompt, sampling, seed, self._options)


def generate(
    model: ModelLike,
    prompts: Any,
    max_new_tokens: int = 64,
    temperature: float = 0.0,
    *,
    top_k: int | None = None,
    top_p: float = 1.0,
    repetition_penalty: float | None = None,
    seed: int | None = None,
    **options: Any,
) -> list[str]:
    """A text for each prompt, as from `Trainer.generate`. `TextGenerator` lists the options."""
    own = [name for name in signature(TextGenerator).parameters if name != "data_options"]
    check_keywords(generate, options, [*own, *DATA_OPTIONS])
    sampling = Sampling(max_new_tokens, temperature, top_k, top_p, repetition_penalty)
    return TextGenerator(model, **options)(prompts, sampling, seed)
