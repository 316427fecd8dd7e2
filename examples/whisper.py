"""Fine-tune the published Whisper files on radio calls, from audio files and their transcripts.

The model is Xenova/whisper-tiny, untouched. The calls are spoken by espeak-ng.

Run it from the repository's root: python -m examples.whisper
"""

import json
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer
from transformers import WhisperFeatureExtractor

from examples import speech
from examples.common import flags, options, ortgrad
from examples.generation import Generator
from models import hub

ENGLISH = "<|startoftranscript|><|en|><|transcribe|><|notimestamps|>"


def transcriber(model: Path, start: str) -> speech.Transcribe:
    generate, tokenizer = Generator(model), Tokenizer.from_file(str(model / "tokenizer.json"))
    extractor = WhisperFeatureExtractor.from_pretrained(model)
    first = tokenizer.encode(start, add_special_tokens=False).ids
    end = json.loads((model / "config.json").read_bytes())["eos_token_id"]

    def transcribe(wave: np.ndarray) -> str:
        inputs = extractor(wave, sampling_rate=speech.RATE, return_tensors="np")
        return tokenizer.decode(generate(dict(inputs), first, end))

    return transcribe


def main(arguments: Sequence[str] | None = None) -> tuple[float, float]:
    parser = options(__doc__, 'JSON Lines files, with "audio" and "text"')
    parser.add_argument("--model", type=Path, help="your own folder, as Optimum exports it")
    parser.add_argument("--decoder-start", default=ENGLISH, help="the language and the task")
    parser.add_argument("--count", type=int, default=96, help="training recordings")
    given, others = parser.parse_known_args(arguments)
    train, held_out = given.data or speech.write_calls(given.folder, given.count)
    model, trained = given.model or hub.whisper_folder(), given.folder / "whisper.trained"

    settings = flags(data=train, decoder_start=given.decoder_start, lr=5e-5, schedule="linear")
    ortgrad("train", model, *settings, *flags(batch_size=2, out=trained), *others)

    transcribing = partial(transcriber, start=given.decoder_start)
    return speech.error_rates(transcribing, model, trained, held_out)


if __name__ == "__main__":
    main()
