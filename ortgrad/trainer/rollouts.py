"""GRPO's data: prompts, which the model answers anew each time that a batch is made of them."""

import inspect
import math
from collections.abc import Mapping, Sequence
from copy import deepcopy
from functools import partial
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from gradient_builders.core import Array
from gradient_builders.errors import OrtgradError, quoted
from ortgrad.data.fields import Locate
from ortgrad.data.padding import IGNORED
from ortgrad.data.part import MakePart, Part, Request
from ortgrad.data.sources.records import Records
from ortgrad.data.text.collation import Collator, token_roles
from ortgrad.data.text.tokens import Tokens
from ortgrad.generation import Codec, Sampling
from ortgrad.graph.names import listing
from ortgrad.losses.reinforcement import GRPO, REWARDS, Reward
from ortgrad.trainer.backend import Backend
from ortgrad.trainer.feeding import Feeder
from ortgrad.trainer.generation import Generation
from ortgrad.trainer.process_group import ProcessGroup
from ortgrad.trainer.state import State


class _Prompt(NamedTuple):
    said: Any  # a text, or messages
    record: Mapping[str, Any]
    ids: Sequence[int] = ()


class Rollouts(Part):
    """`training` writes with the weights that move, and `inference` with those that are judged."""

    options = "columns", "chat_template", "stop_tokens", "causal_lm", "group_by_length"
    is_random = reads_weights = True

    def __init__(
        self,
        loss: GRPO,
        training: Generation,
        inference: Generation,
        records: Records,
        request: Request,
    ) -> None:
        self._loss, self._training, self._inference = loss, training, inference
        self._key = records.key(request.options.columns or ["prompt", "messages"]) or "prompt"
        self.keys, self.rows = [*records.examples], loss.generations
        # A repetition penalty from the folder would sample from another policy than the loss's.
        filters = loss.temperature, loss.top_k, loss.top_p
        self._sampling = Sampling(loss.max_new_tokens, *filters, repetition_penalty=1.0)
        self._codec, text = Codec(request.settings), request.settings.text
        labels, self._rewards = (field for field in request.fields if field.target)
        roles = token_roles(request.fields) | {labels: "labels"}
        self._collator = Collator(roles, text.pad_id, causal=True)
        self._context = self._collator.width or text.position_limit or text.max_positions

    def parse(self, records: Records) -> list[_Prompt]:
        prompts = enumerate(records.values(self._key, "columns"))
        return [_Prompt(said, records[row]) for row, said in prompts]

    def is_doubtful(self, value: Any) -> bool:
        return True

    def encode(self, values: Sequence[Any], locate: Locate) -> list[_Prompt]:
        prompts = []
        for row, prompt in enumerate(values):
            ids = self._codec.prompt({**prompt.record, "prompt": prompt.said}, locate(row))
            if len(ids) >= (self._context or math.inf):
                raise OrtgradError(
                    f"The prompt in {locate(row)} has {len(ids)} tokens, and the model takes "
                    f"{self._context} with its answer. Shorten or remove that prompt."
                )
            prompts.append(prompt._replace(ids=ids))
        self._collator.checked([Tokens(np.array(x.ids, int), None) for x in prompts], locate)
        return prompts

    def length(self, value: Any) -> int:
        return len(value.ids) + self._loss.max_new_tokens

    def collate(self, values: Sequence[Any], seeds: Array | None) -> dict[str, Array]:
        prompts = [prompt for prompt in values for _ in range(self.rows)]
        generation = self._inference if seeds is None else self._training
        seed = int(seeds[0]) if seeds is not None and prompts else 0
        answers = generation.generator(self._codec)([x.ids for x in prompts], self._sampling, seed)
        batch = self._collator([[self._joined(*x)] for x in zip(prompts, answers, strict=True)])
        known, functions = self._keywords(prompts, answers), self._loss.rewards
        rewards = [_scores(name, f, known) if prompts else [] for name, f in functions.items()]
        return batch | {REWARDS: np.array(rewards, self._rewards.dtype).T.copy()}

    def _joined(self, prompt: _Prompt, answer: Sequence[int]) -> Tokens:
        ids = np.array([*prompt.ids, *answer])
        is_cut = answer[-1] not in self._codec.constraints.eos_token_id
        first = len(ids) if is_cut and self._loss.mask_truncated else len(prompt.ids)
        return Tokens(ids, np.where(np.arange(len(ids)) < first, IGNORED, ids))

    def _keywords(
        self, prompts: Sequence[_Prompt], answers: Sequence[Sequence[int]]
    ) -> dict[str, list[Any]]:
        """What TRL hands a reward function. The answer to a chat is a list of one message."""
        keys = dict.fromkeys([*self.keys, *(key for x in prompts for key in x.record)])
        completions = [
            text if isinstance(prompt.said, str) else [{"role": "assistant", "content": text}]
            for prompt, text in zip(prompts, map(self._codec.decode, answers), strict=True)
        ]
        return {key: [x.record.get(key) for x in prompts] for key in keys if key != self._key} | {
            "prompts": [prompt.said for prompt in prompts],
            "completions": completions,
            "completion_ids": [*answers],
        }


def for_training(
    state: State, backend: Backend, feeder: Feeder, inference: Generation
) -> MakePart | None:
    """What makes a trainer's examples, if its loss is GRPO."""
    step, training = state.step, inference
    if not isinstance(loss := step.task.loss, GRPO):
        return None
    if step.ema:
        weights = {name: state.buffers[name] for name in step.task.state}
        training = Generation(step.task, backend, weights, feeder)
    return partial(Rollouts, loss, training, inference)


def mean_reward(loss: GRPO, batch: Mapping[str, Any], group: ProcessGroup) -> float | None:
    """Over all ranks' answers that have a reward."""
    rewards = np.asarray(batch[REWARDS])
    own = float(np.nansum(rewards * loss.weights)), int((~np.isnan(rewards)).any(1).sum())
    total, count = map(sum, group.barrier("a batch's rewards", *own))
    return total / count if count else None


def _scores(name: str, function: Reward, known: Mapping[str, list[Any]]) -> list[float]:
    """A function gets copies, and without `**kwargs` only what it names."""
    parameters, count = inspect.signature(function).parameters.values(), len(known["prompts"])
    named = [x for x in parameters if x.kind not in (x.VAR_KEYWORD, x.VAR_POSITIONAL)]
    if missing := [x.name for x in named if x.default is x.empty and x.name not in known]:
        raise OrtgradError(
            f"The reward function {quoted(name)} takes {listing(missing)}, but there are only "
            f"{listing(known)}. Rename its parameter, or add that key to the data."
        )
    takes_all = any(x.kind is x.VAR_KEYWORD for x in parameters)
    keys = known if takes_all else [x.name for x in named if x.name in known]
    given = function(**{key: [*map(deepcopy, known[key])] for key in keys})
    scores = given.tolist() if hasattr(given, "tolist") else given
    if not (isinstance(scores, Sequence) and len(scores) == count and all(map(_is_score, scores))):
        raise OrtgradError(
            f"The reward function {quoted(name)} gave {quoted(given)} for {count} completions. "
            "Return a list with a finite number, or None, for each."
        )
    return [math.nan if x is None else float(x) for x in scores]


def _is_score(x: object) -> bool:
    return x is None or (isinstance(x, Real | np.bool_) and math.isfinite(x))
