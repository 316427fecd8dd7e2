"""`ortgrad evaluate`."""

from pathlib import Path
from typing import Any

import ortgrad
from ortgrad.cli import functions, options
from ortgrad.cli.data_options import LabelledData
from ortgrad.cli.groups import OptionGroup, given, option
from ortgrad.cli.output import print_json, print_table
from ortgrad.cli.training_options import LossOptions

_FIGURES = "precision", "recall", "f1"


class Measures(OptionGroup):
    """What to measure."""

    metrics: list[str] | None = option(
        "NAME", "A further metric: f1, exact_match, wer...", "--metric"
    )
    text_metrics: list[str] | None = functions.TEXT_METRICS
    max_new_tokens: int | None = option("N", "Stop each text that a metric judges after N tokens.")
    confusion_matrix: Path | None = option("FILE", "Draw a confusion matrix: .png, .svg or .pdf.")

    def keywords(self) -> dict[str, Any]:
        keywords = super().keywords()
        own = functions.text_metrics(keywords.pop("text_metrics", None))
        return keywords | {"metrics": [*(self.metrics or ()), *own]}


def evaluate(
    model: options.ModelOrFolder,
    measures: Measures,
    dataset: LabelledData,
    objective: LossOptions,
    running: options.Running,
    as_json: bool = options.JSON,
) -> None:
    """Measure a model's loss and metrics on data, and a classifier's figures for each class.

    The loss, the metrics and the way to read the data are the model's own, unless they are given.

    \b
    Example:
      ortgrad evaluate model.onnx --data data.npz --metric f1
    """
    chosen = measures.keywords() | dataset.keywords() | objective.keywords() | running.keywords()
    result = ortgrad.evaluate(model, dataset.data, **chosen)
    if as_json:
        print_json({**result, **given(per_class=result.per_class)})
        return
    print_table("Evaluated", [(name, f"{x:.4g}") for name, x in result.items()])
    rows = [
        (*(f"{own[name]:.3f}" for name in _FIGURES), own["support"], label)
        for label, own in result.per_class.items()
        if own["support"]
    ]
    if rows:
        print_table("Each class in the data", [(*_FIGURES, "support", "class"), *rows])
