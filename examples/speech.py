"""What the speech examples share: generated radio calls, and the word error rate."""

import itertools
import random
import re
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
import soundfile
from scipy.signal import resample_poly

from examples.common import read_json_lines, report, write_json_lines

LETTERS = """alpha bravo charlie delta echo foxtrot golf hotel india juliet kilo lima mike november
    oscar papa quebec romeo sierra tango uniform victor whiskey yankee zulu""".split()
ORDERS = "hold short, line up, go around, turn left, turn right, taxi back, climb, descend"
VOICES = "en-us+m1", "en-us+f2", "en-gb+m3", "en-gb+f4"
HELD_OUT_VOICES = "en-us+m2", "en-gb+f3"
RATE = 16000

Transcribe = Callable[[np.ndarray], str]


def write_calls(folder: Path, count: int) -> tuple[Path, Path]:
    """Calls such as "kilo tango hold short". The held-out ones have other texts and voices."""
    if not shutil.which("espeak-ng"):
        sys.exit("The recordings are made by espeak-ng. Install it, or give your own with --data.")
    calls = list(map(" ".join, itertools.product(LETTERS, LETTERS, ORDERS.split(", "))))
    random.Random(0).shuffle(calls)
    (folder / "calls").mkdir(parents=True, exist_ok=True)

    def spoken(text: str, voice: str) -> dict[str, str]:
        clip = f"calls/{text.replace(' ', '-')}.wav"
        subprocess.run(["espeak-ng", "-v", voice, "-w", folder / clip, text], check=True)
        return {"audio": clip, "text": text}

    train = map(spoken, calls[:count], itertools.cycle(VOICES))
    held_out = map(spoken, calls[-40:], itertools.cycle(HELD_OUT_VOICES))
    return (
        write_json_lines(folder / "calls.jsonl", train),
        write_json_lines(folder / "calls.held-out.jsonl", held_out),
    )


def error_rates(
    transcriber: Callable[[Path], Transcribe], original: Path, trained: Path, data: Path
) -> tuple[float, float]:
    """The word error rate before and after training, ignoring letter case and punctuation."""
    rows = read_json_lines(data)
    waves = [_waveform(data.parent / row["audio"]) for row in rows]
    true = [_words(row["text"]) for row in rows]
    before, after = (
        sum(map(edit_distance, map(_words, map(transcriber(model), waves)), true))
        / sum(map(len, true))
        for model in (original, trained)
    )
    return report(before, after, len(rows), "Word error rate")


def _waveform(path: Path) -> np.ndarray:
    wave, rate = soundfile.read(path, dtype="float32", always_2d=True)
    return resample_poly(wave.mean(axis=1), RATE, rate)


def _words(text: str) -> list[str]:
    return re.findall(r"[\w']+", text.lower())


def edit_distance(a: list[str], b: list[str]) -> int:
    row = list(range(len(b) + 1))
    for i, x in enumerate(a, 1):
        above, row = row, [i]
        for j, y in enumerate(b):
            row.append(min(above[j] + (x != y), above[j + 1] + 1, row[j] + 1))
    return row[-1]
