"""Train a scikit-learn export further from a CSV file, with one command.

A scaler and a logistic regression are fitted to 20 patients and exported. Then more are diagnosed,
and only the .onnx file is at hand. The data are W. Wolberg, N. Street and O. Mangasarian's
"Breast Cancer Wisconsin (Diagnostic)", as scikit-learn ships them.

Run it from the repository's root: python -m examples.table
"""

import csv
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx

from examples.common import flags, options, ortgrad, plain_session, report


def prepare(folder: Path) -> tuple[Path, Path, Path]:
    """The export, the rows that came later and the held-out rows. No patient is in two of them."""
    from skl2onnx import to_onnx
    from sklearn.datasets import load_breast_cancer
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    data = load_breast_cancer()
    x, labels = data.data.astype(np.float32), data.target_names[data.target]
    first, later, held_out = np.split(np.random.default_rng(0).permutation(len(x)), [20, 369])
    pipeline = make_pipeline(StandardScaler(), LogisticRegression()).fit(x[first], labels[first])
    onnx.save(to_onnx(pipeline, x[:1]), model := folder / "diagnosis.onnx")

    def write(name: str, rows: np.ndarray) -> Path:
        with (folder / name).open("w", newline="") as file:
            lines = ([*data.data[row], labels[row]] for row in rows)
            csv.writer(file).writerows([[*data.feature_names, "diagnosis"], *lines])
        return folder / name

    return model, write("patients.csv", later), write("patients.held-out.csv", held_out)


def accuracy(model: Path, rows: list[dict[str, str]], target: str) -> float:
    """The accuracy of the file's own label output."""
    session = plain_session(model)
    x = np.array([[cell for name, cell in row.items() if name != target] for row in rows], "f4")
    labels, _ = session.run(None, {session.get_inputs()[0].name: x})
    return float(np.mean(labels.astype(str) == [row[target] for row in rows]))


def main(arguments: Sequence[str] | None = None) -> tuple[float, float]:
    parser = options(__doc__, "CSV files")
    parser.add_argument("--model", type=Path, help="your own exported classifier")
    parser.add_argument("--target", default="diagnosis", help="the label's column")
    given, others = parser.parse_known_args(arguments)
    if bool(given.model) != bool(given.data):
        parser.error("--model and --data go together")
    given.folder.mkdir(parents=True, exist_ok=True)
    model, train, held_out = (given.model, *given.data) if given.data else prepare(given.folder)

    trained = given.folder / f"{model.stem}.trained.onnx"
    settings = flags(data=train, target=given.target, lr=0.02, epochs=10, out=trained)
    ortgrad("train", model, *settings, *others)

    with held_out.open(newline="", encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    return report(*(accuracy(file, rows, given.target) for file in (model, trained)), len(rows))


if __name__ == "__main__":
    main()
