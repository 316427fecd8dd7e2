"""Fine-tune wav2vec2 on radio calls with the CTC loss, from audio files and their transcripts.

The weights are facebook/wav2vec2-base-960h. The calls are spoken by espeak-ng. PyTorch only makes
the .onnx file.

Run it from the repository's root: python -m examples.wav2vec2
"""

import json
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path

import numpy as np

from examples import speech
from examples.common import flags, options, ortgrad, plain_session
from models import hub


def transcriber(model: Path) -> speech.Transcribe:
    session = plain_session(next(model.glob("**/model.onnx")))
    letters = {i: x for x, i in json.loads((model / "vocab.json").read_bytes()).items()}
    blank = json.loads((model / "config.json").read_bytes())["pad_token_id"]

    def transcribe(wave: np.ndarray) -> str:
        x = ((wave - wave.mean()) / np.sqrt(wave.var() + 1e-7))[None]
        known = {"input_values": x, "attention_mask": np.ones(x.shape, np.int64)}
        (logits,) = session.run(["logits"], {i.name: known[i.name] for i in session.get_inputs()})
        path = (token for token, _ in groupby(logits[0].argmax(axis=1)))
        return "".join(letters[token] for token in path if token != blank).replace("|", " ")

    return transcribe


def main(arguments: Sequence[str] | None = None) -> tuple[float, float]:
    parser = options(__doc__, 'JSON Lines files, with "audio" and "text"')
    parser.add_argument("--model", type=Path, help="your own folder, as Optimum exports it")
    parser.add_argument("--count", type=int, default=240, help="training recordings")
    given, others = parser.parse_known_args(arguments)
    train, held_out = given.data or speech.write_calls(given.folder, given.count)
    model, trained = given.model or given.folder / "wav2vec2", given.folder / "wav2vec2.trained"
    if not (given.model or (model / "vocab.json").exists()):
        hub.export_wav2vec2(model)

    settings = flags(data=train, loss="ctc", freeze="*/feature_extractor/*", lr=5e-5, clip_norm=1)
    settings += flags(schedule="linear", batch_size=4, out=trained)
    ortgrad("train", model, *settings, *others)

    return speech.error_rates(transcriber, model, trained, held_out)


if __name__ == "__main__":
    main()
