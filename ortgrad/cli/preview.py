"""`ortgrad preview`."""

from dataclasses import asdict
from typing import Annotated

from ortgrad.cli import options
from ortgrad.cli.groups import option, with_groups
from ortgrad.cli.output import print_json
from ortgrad.cli.train import Data


@with_groups
def preview(
    model: options.ModelOrFolder,
    reading: Data,
    example: Annotated[int, option("--example", "N", "Which one, counting from 0.")] = 0,
    as_json: options.Json = False,
) -> None:
    """Show one example of a language model's data, with the tokens that the loss covers.

    Only the tokenizer and the chat template of MODEL's folder are read.

    \b
    Example:
      ortgrad preview smollm2/ --data chat.jsonl
    """
    import ortgrad

    chosen = {"tokenizer": model if model.is_dir() else model.parent} | reading.arguments()
    shown = ortgrad.preview(reading.data, example, **chosen)
    if as_json:
        print_json(asdict(shown))
    else:
        print(shown)
