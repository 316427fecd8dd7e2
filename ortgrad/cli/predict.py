"""`ortgrad predict`."""

from pathlib import Path
from typing import Annotated, Any

import typer

import ortgrad
from ortgrad import OrtgradError
from ortgrad.cli import options
from ortgrad.cli.data_options import Reading, TargetText
from ortgrad.cli.groups import OptionGroup, given, option
from ortgrad.cli.output import plain, print_json_list
from ortgrad.cli.settings import settings

Inputs = Annotated[
    list[str] | None,
    typer.Argument(metavar="INPUT", help="A data file, a folder, an image, audio or a text."),
]
Texts = Annotated[
    list[str] | None,
    typer.Option("--text", metavar="TEXT", help="A text, even if it reads like a path."),
]


class Reporting(OptionGroup):
    """Reading the model's output."""

    top_k: int | None = option("N", "Show the N likeliest classes. By default 5.")
    save_masks: Path | None = option("DIR", "Write each segmentation mask there, as a PNG.")
    max_new_tokens: int | None = option("N", "Stop a model's text after N tokens. By default 256.")
    decoder_start: str | None = TargetText.decoder_start
    loss: str | None = option("NAME", "The loss that the model was trained with, if it names none.")
    loss_options: list[str] | None = option("KEY=VALUE", "A setting of that loss.", "--loss-option")
    output: str | None = option("NAME", "The output to read, of several.", "--output-name")

    def keywords(self) -> dict[str, Any]:
        return super().keywords() | given(loss_options=settings(self.loss_options, "--loss-option"))


def predict(
    model: options.ModelOrFolder,
    reporting: Reporting,
    reading: Reading,
    running: options.Running,
    inputs: Inputs = None,
    texts: Texts = None,
    as_json: bool = options.JSON,
) -> None:
    """Print what a model makes of each input: labels, entities, a value, a text or an embedding.

    Each line has the input, a tab, and its prediction. Inputs are prepared as the model says.

    \b
    Example:
      ortgrad predict model.onnx data.npz --top-k 3
    """
    if not (inputs or texts):
        raise OrtgradError("There is nothing to predict. Give a file, a folder or a text as INPUT.")
    chosen = reporting.keywords() | reading.keywords() | running.keywords()
    predictor = ortgrad.Predictor(model, **chosen)
    found = predictor(*inputs or (), *filter(None, [texts]))
    if as_json:
        print_json_list({key: x for key, x in one.items() if key != "mask"} for one in found)
        return
    for one in found:
        name = f"{one['file']}:{one['input']}" if "file" in one else one["input"]
        print(plain(name), *map(plain, _columns(one)), sep="\t", flush=True)


def _columns(prediction: dict[str, Any]) -> list[str]:
    match prediction:
        case {"scores": scores}:
            return [f"{label} {score:.4f}" for label, score in scores.items()]
        case {"labels": labels}:
            return [" ".join(labels)]
        case {"entities": pieces} | {"words": pieces}:
            return [f"{x['text']} [{x['label']} {x['score']:.4f}]" for x in pieces]
        case {"shares": shares}:
            return [f"{label} {share:.1%}" for label, share in shares.items()]
        case {"text": text}:
            return [text]
        case {"outputs": outputs}:
            return [f"{name} {_numbers(y)}" for name, y in outputs.items()]
    return [_numbers(prediction.get("embedding", prediction.get("value")))]


def _numbers(value: Any) -> str:
    items = value.ravel().tolist() if hasattr(value, "ravel") else [value]
    return " ".join(f"{x:.6g}" if isinstance(x, float) else str(x) for x in items)
