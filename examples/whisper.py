"""Fine-tune the published Whisper files on radio calls, from audio files and their transcripts.

The model is Xenova/whisper-tiny, untouched. The calls are spoken by espeak-ng.

Run it from the repository's root: python -m examples.whisper
"""

from collections.abc import Sequence
from pathlib import Path

from examples import speech
from examples.common import flags, options, ortgrad, read_json_lines, report, result_of
from models import hub

ENGLISH = "<|startoftranscript|><|en|><|transcribe|><|notimestamps|>"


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

    judging = flags(data=held_out, decoder_start=given.decoder_start, metric="normalized_wer")
    judging += flags(max_new_tokens=24, batch_size=4)
    before, after = (result_of("evaluate", x, *judging)["normalized_wer"] for x in (model, trained))
    return report(before, after, len(read_json_lines(held_out)), "Word error rate")


if __name__ == "__main__":
    main()
