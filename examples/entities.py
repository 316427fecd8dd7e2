"""Give the published MiniLM file a head that finds named entities, and keep its best F1.

The model is Xenova/all-MiniLM-L6-v2, untouched. The sentences are generated. No PyTorch is needed.

Run it from the repository's root: python -m examples.entities
"""

import random
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import onnxruntime
from tokenizers import Tokenizer

from examples import common
from examples.common import flags, options, ortgrad, plain_session, read_json_lines
from models import hub

FIRST = "Ada Omar Li Ingrid Tomas Priya Kofi Elena Hugo Mei Yusuf Clara Ravi Nora Piet Zainab"
LAST = (
    "Berg Okafor Silva Novak Tanaka Haddad Weber Rossi Dubois Khan Moreno Olsen Ito Baker Kim Roy"
)
CITIES = """Oslo, Lima, New York, Nairobi, Hanoi, Cape Town, Lyon, Porto, Hong Kong, Quito, Turin,
    San Diego, Accra, Perth, Buenos Aires, Graz"""
TRADES = "Steel", "Bank", "Airlines", "Press", "Motors", "University"
SENTENCES = """PER joined ORG in LOC last spring; ORG has moved its office from LOC to LOC;
    a letter from PER reached LOC on Monday; PER and PER now run ORG; shares of ORG fell again;
    the mayor of LOC thanked PER for the gift; in LOC , ORG hired two hundred people;
    nobody at ORG would name PER; PER flew home to LOC; ORG was sued by PER over unpaid wages;
    trains to LOC were late , said PER; the deal makes ORG the largest employer in LOC"""


def sentences(count: int, part: slice, seed: int) -> Iterator[dict[str, list[str]]]:
    """Labelled sentences, made from one `part` of the names and of the templates."""
    rng, cities = random.Random(seed), CITIES.split(",")[part]
    first, last = FIRST.split()[part], LAST.split()[part]
    pools = {"PER": (first, last), "LOC": (cities,), "ORG": (last + cities, TRADES)}
    for _ in range(count):
        words, tags = [], []
        for word in rng.choice(SENTENCES.split(";")[part]).split():
            name = " ".join(map(rng.choice, pools.get(word, [[word]]))).split()
            words += name
            tags += [f"B-{word}", *[f"I-{word}"] * (len(name) - 1)] if word in pools else ["O"]
        yield {"tokens": words, "ner_tags": tags}


def write_sentences(folder: Path, count: int) -> tuple[Path, Path]:
    """Write both splits. The held-out sentences have other names and other templates."""
    return (
        common.write_json_lines(folder / "entities.jsonl", sentences(count, slice(-4), 0)),
        common.write_json_lines(
            folder / "entities.held-out.jsonl", sentences(200, slice(-4, None), 1)
        ),
    )


def entities(tags: Sequence[str]) -> set[tuple[int, str, int]]:
    """Each entity's first word, kind and length. As in CoNLL, a stray I- tag starts an entity."""
    text = "".join(f"{tag} " for tag in tags)
    found = re.finditer(r"[BI]-(\S+) (?:I-\1 )*", text)
    return {(text.count(" ", 0, x.start()), x[1], x[0].count(" ")) for x in found}


def f1(found: Sequence[Sequence[str]], true: Sequence[Sequence[str]]) -> float:
    pairs = list(zip(map(entities, found), map(entities, true), strict=True))
    return 2 * sum(len(a & b) for a, b in pairs) / sum(len(a) + len(b) for a, b in pairs)


def main(arguments: Sequence[str] | None = None) -> tuple[float, float]:
    parser = options(__doc__, 'JSON Lines files, with "tokens" and their "ner_tags" by name')
    parser.add_argument("--model", type=Path, help="your own folder, with a BERT and its tokenizer")
    parser.add_argument("--count", type=int, default=1000, help="training sentences")
    given, others = parser.parse_known_args(arguments)
    train, held_out = given.data or write_sentences(given.folder, given.count)
    model, trained = given.model or hub.minilm_folder(), given.folder / "entities.trained.onnx"

    settings = flags(data=train, head="auto", pooling="none", lr=1e-4, group="head.*:lr=3e-3")
    settings += flags(batch_size=16, validation=0.1, validate_every=20, metric="entity_f1")
    settings += flags(monitor="entity_f1", keep_best=True, out=trained)
    ortgrad("train", model, *settings, *others)

    tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
    tokenizer.no_padding()

    def by_word(session: onnxruntime.InferenceSession, row: dict[str, list[str]]) -> np.ndarray:
        """The output at each word's first token."""
        encoding = tokenizer.encode(row["tokens"], is_pretokenized=True)
        (outputs,) = session.run(None, common.token_inputs([encoding]))[0]
        return outputs[[encoding.word_ids.index(i) for i in range(len(row["tokens"]))]]

    known, rows = read_json_lines(train), read_json_lines(held_out)
    true, session = [row["ner_tags"] for row in rows], plain_session(trained)
    classes = common.classes_of(session)
    after = f1([classes[by_word(session, row).argmax(axis=1)] for row in rows], true)

    session = plain_session(next(model.glob("**/model.onnx")))
    vectors = np.concatenate([by_word(session, row) for row in known])
    means = common.class_means(vectors, [tag for row in known for tag in row["ner_tags"]], classes)
    before = f1([classes[(by_word(session, row) @ means.T).argmax(axis=1)] for row in rows], true)
    return common.report(before, after, len(rows), "Entity F1")


if __name__ == "__main__":
    main()
