"""`ortgrad preview`."""

from dataclasses import asdict

import ortgrad
from ortgrad.cli import options
from ortgrad.cli.data_options import Data
from ortgrad.cli.groups import option
from ortgrad.cli.output import print_json


def preview(
    model: options.ModelOrFolder,
    dataset: Data,
    example: int = option("N", "The example to show, counting from 0.", default=0),
    as_json: bool = options.JSON,
) -> None:
    """Show one example of a language model's data, with the tokens that the loss covers.

    The tokenizer and the chat template are MODEL's own, from its folder or from its metadata.

    \b
    Example:
      ortgrad preview smollm2/ --data chat.jsonl
    """
    shown = ortgrad.preview(dataset.data, example, model=model, **dataset.keywords())
    if as_json:
        print_json(asdict(shown))
    else:
        print(shown)
