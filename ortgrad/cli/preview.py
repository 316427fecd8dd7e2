"""`ortgrad preview`."""

from dataclasses import asdict
from typing import Annotated

from ortgrad.cli import options
from ortgrad.cli.groups import option, with_groups
from ortgrad.cli.output import print_json
from ortgrad.cli.train import Data


@with_groups
def preview(
    reading: Data,
    example: Annotated[int, option("--example", "N", "Which one, counting from 0.")] = 0,
    as_json: options.Json = False,
) -> None:
    """Show one example of a language model's data, with the tokens that the loss covers.

    \b
    Example:
      ortgrad preview --data chat.jsonl --tokenizer smollm2/
    """
    from ortgrad import data

    shown = data.preview(reading.data, example, **reading.arguments())
    if as_json:
        print_json(asdict(shown))
    else:
        print(shown)
