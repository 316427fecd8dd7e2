"""`ortgrad generate`."""

import sys
import unicodedata
from pathlib import Path
from typing import Annotated, Any

import typer

import ortgrad
from ortgrad import OrtgradError
from ortgrad.cli import options
from ortgrad.cli.data_options import TargetText, Text
from ortgrad.cli.groups import OptionGroup, flag, given, option
from ortgrad.cli.output import plain, print_json

Prompt = Annotated[
    str, typer.Argument(metavar="PROMPT", help="A text, an audio file, or - to read stdin.")
]


class Choosing(OptionGroup):
    """Choosing tokens."""

    max_new_tokens: int = option("N", "Stop after N tokens. By default 256.", default=256)
    temperature: float | None = option("X", "Sample at this temperature. By default 0: greedy.")
    top_k: int | None = option("N", "Sample from the N likeliest tokens.")
    top_p: float | None = option("X", "Sample from the likeliest tokens with X of the probability.")
    repetition_penalty: float | None = option(
        "X", "Above 1, avoid repeats. By default the model's."
    )


class Prompting(OptionGroup):
    """The prompt, by default as the model's files say."""

    system: str | None = option("TEXT", "A system message to put before the prompt.")
    raw: bool = flag("--raw", "Continue the text as it is, with no chat template.", default=False)
    tokenizer: str | None = Text.tokenizer
    source_prefix: list[str] | None = Text.source_prefix
    decoder_start: str | None = TargetText.decoder_start
    chat_template: str | None = TargetText.chat_template
    stop_tokens: list[str] | None = TargetText.stop_tokens

    def keywords(self) -> dict[str, Any]:
        return {name: x for name, x in super().keywords().items() if name not in ("system", "raw")}


def generate(
    model: options.ModelOrFolder,
    prompt: Prompt,
    choosing: Choosing,
    prompting: Prompting,
    runtime: options.Runtime,
    seed: int | None = option("N", "Decides what is sampled. The same N gives the same text."),
    lora: Path | None = options.Running.lora,
    as_json: bool = options.JSON,
) -> None:
    """Print a model's answer to a prompt, as it is written.

    A model with a chat template gets the prompt as the user's message. Any other continues it, and
    an encoder-decoder translates or transcribes it.

    \b
    Example:
      ortgrad generate smollm2/ "What is ONNX?" --temperature 0.7
    """
    sampling = ortgrad.Sampling(**choosing.keywords())
    chosen = prompting.keywords() | runtime.keywords() | given(lora=lora)
    generator, text = ortgrad.TextGenerator(model, **chosen), prompt
    if prompt == "-":
        text = sys.stdin.read().removesuffix("\n")
    said: object = text
    if generator.chats and not prompting.raw:
        turns = given(system=prompting.system, user=text)
        said = [{"role": role, "content": content} for role, content in turns.items()]
    elif prompting.system is not None:
        raise OrtgradError("--system needs a chat template, and no --raw. Put it in the prompt.")
    pieces = generator.stream(said, sampling, seed)
    if as_json:
        print_json({"input": text, "text": "".join(pieces)})
        return
    for piece in pieces:
        print(*map(_harmless, piece), sep="", end="", flush=True)
    print()


def _harmless(character: str) -> str:
    """A model's text may have lines, but may not command the terminal."""
    is_control = unicodedata.category(character) == "Cc" and character not in "\n\t"
    return plain(character) if is_control else character
