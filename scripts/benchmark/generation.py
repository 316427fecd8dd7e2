"""Greedy text from SmolLM2, beside Transformers and onnxruntime-genai.

A time runs from the chats to the texts, with the model loaded. The status is 1 if a goal is missed.
"""

import argparse
import json
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from scripts.benchmark.engines import THREADS
from scripts.benchmark.figures import Figure, digits, fastest, report, table
from scripts.benchmark.lora import folder_of
from scripts.benchmark.machine import caption, describe_machine
from scripts.benchmark.measure import process

# Their lengths differ, and each answer takes all of the tokens that it is given.
QUESTIONS = [
    "Explain how a rainbow forms, step by step.",
    "Write a long story about a lighthouse.",
    "Describe the history of the bicycle, from the first wooden frames to the racers of today.",
    "How do I bake bread? Give every step.",
    "Compare cats and dogs as pets for a family that lives in a small flat, in three paragraphs.",
    "List ten tips for learning a language.",
    "Write an essay on why the sea is salty, for a reader who knows no chemistry at all.",
    "Explain in detail what a compiler does.",
]
CHATS = [[{"role": "user", "content": question}] for question in QUESTIONS]
# Each engine's weights, and the least speed over each of its peers.
GOALS = {"fp32": {"transformers": 2.0, "genai-fp32": 0.7}, "int4": {"genai-int4": 0.7}}

PARSER = argparse.ArgumentParser()
PARSER.add_argument("--tokens", type=int, default=64, help="new ones for each prompt")
PARSER.add_argument("--rounds", type=int, default=3)
PARSER.add_argument("--threads", type=int, default=THREADS)

Chats = list[list[dict[str, str]]]
Write = Callable[[Chats, int], list[str]]
_write: Write  # that of this process


def by_transformers(folder: Path, threads: int) -> Write:
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    torch.set_num_threads(threads)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="left")

    def write(chats: Chats, tokens: int) -> list[str]:
        how = {"add_generation_prompt": True, "padding": True, "return_tensors": "pt"}
        inputs = tokenizer.apply_chat_template(chats, return_dict=True, **how)
        found = model.generate(**inputs, max_new_tokens=tokens, do_sample=False)
        return tokenizer.batch_decode(found[:, inputs["input_ids"].shape[1] :], True)

    return write


def by_genai(folder: Path, threads: int) -> Write:
    import onnxruntime_genai as genai

    config, session = genai.Config(str(folder)), {"intra_op_num_threads": threads}
    config.overlay(json.dumps({"model": {"decoder": {"session_options": session}}}))
    model = genai.Model(config)
    tokenizer = genai.Tokenizer(model)

    def write(chats: Chats, tokens: int) -> list[str]:
        render = partial(tokenizer.apply_chat_template, add_generation_prompt=True)
        prompts = tokenizer.encode_batch([render(json.dumps(chat)) for chat in chats])
        width, settings = prompts.shape()[1], genai.GeneratorParams(model)
        settings.set_search_options(batch_size=len(chats), max_length=width + tokens)
        generator = genai.Generator(model, settings)
        generator.append_tokens(prompts)
        while not generator.is_done():
            generator.generate_next_token()
        return [tokenizer.decode(generator.get_sequence(n)[width:]) for n in range(len(chats))]

    return write


def by_ortgrad(folder: Path, threads: int) -> Write:
    from ortgrad import Sampling, TextGenerator

    generator = TextGenerator(folder, device="cpu", threads=threads)
    return lambda chats, tokens: generator(chats, Sampling(tokens))


ENGINES = {
    "transformers": (by_transformers, "peft"),
    "genai-fp32": (by_genai, "fp32"),
    "fp32": (by_ortgrad, "fp32"),
    "genai-int4": (by_genai, "int4"),
    "int4": (by_ortgrad, "int4"),
}


def begin(engine: str, folder: Path, threads: int) -> None:
    global _write
    _write = ENGINES[engine][0](folder, threads)
    _write(CHATS[:1], 2)


def write(prompts: int, tokens: int) -> list[str]:
    return _write(CHATS[:prompts], tokens)


def smollm2() -> Iterator[Figure]:
    given, sizes = PARSER.parse_args(), (1, len(CHATS))
    texts: dict[tuple[str, int], list[str]] = {}
    with ExitStack() as stack:
        calls = {name: stack.enter_context(process()) for name in ENGINES}
        for name, call in calls.items():
            call(begin, name, folder_of(ENGINES[name][1]), given.threads)

        def run(name: str, size: int) -> None:
            texts[name, size] = calls[name](write, size, given.tokens)

        cases = [(name, size) for size in sizes for name in ENGINES]
        times = fastest(given.rounds, *(partial(run, *case) for case in cases))
        rates = {case: case[1] * given.tokens / x for case, x in zip(cases, times, strict=True)}
    columns = {"Engine": list(ENGINES)} | {
        f"Tokens/s, batch of {size}": [digits(rates[name, size], 3) for name in ENGINES]
        for size in sizes
    }
    print(caption(describe_machine(given.threads)), table(columns), "", sep="\n", flush=True)
    for size in sizes:
        assert texts["fp32", size] == texts["transformers", size], "The texts are not the same."
    assert texts["int4", 1] == texts["genai-int4", 1], "The texts in 4 bits are not the same."
    for name, peers in GOALS.items():
        for peer, least in peers.items():
            for size in sizes:
                speed = rates[name, size] / rates[peer, size]
                yield Figure(f"{name}, batch of {size}: speed over {peer}", speed, least=least)


if __name__ == "__main__":
    raise SystemExit(report(__doc__, smollm2, parser=PARSER))
