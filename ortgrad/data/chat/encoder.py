"""Making tokens of a conversation, and marking those that the assistant must write."""

import itertools
import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from ortgrad.data.chat import marks
from ortgrad.data.chat.marks import Message, Piece
from ortgrad.data.chat.speaker import ANSWER, QUESTION, Said, Speaker
from ortgrad.data.chat.template import Chat, ChatTemplate, TemplateError
from ortgrad.data.fields import Array
from ortgrad.settings import TextSettings

_CACHED_LAYOUTS = 512
_CHUNK = 1 << 16  # characters that are tokenized together
_HALF_A_TAG = re.compile(r"</?\w*\Z")
_EMPTY_THOUGHT = re.compile(r"(<think>\s*)?</think>\s*|<think>\s*")


class Rendered(NamedTuple):
    text: str
    spans: list[tuple[int, int]]
    """Of the characters that the assistant must write."""


class _Run(NamedTuple):
    """Pieces that the assistant writes without a break, and how much of the gaps around them."""

    first: int
    start: int
    """In the gap of the piece `first`."""
    after: int
    end: int
    """In the gap of the piece `after`."""
    stop: str | None


class ChatEncoder:
    """Raises `TemplateError` for a conversation that the template cannot say.

    Attributes:
        stop_tokens: Those that have been taught to end a turn so far.
    """

    def __init__(self, tokenizer: Any, settings: TextSettings) -> None:
        """`tokenizer` neither truncates nor pads."""
        self._tokenizer, special = tokenizer, settings.special_tokens
        self._served = [*filter(None, [*settings.stop_tokens, special.get("eos_token")])]
        added = [token.content for token in tokenizer.get_added_tokens_decoder().values()]
        self._special, self._bos = _any_of([*added, *self._served]), special.get("bos_token", "")
        self._template = ChatTemplate(settings.chat_templates, special)
        self._speaker = Speaker(self._template)
        self._layouts: dict[Any, list[_Run]] = {}
        self.stop_tokens: list[str] = []

    def taught(self, chat: Chat) -> Rendered:
        said = self._speaker.say(chat)
        if said.thought:
            said = self._with_thought(said, said.thought.text)
        text, runs = said.text, self._runs(said)
        gaps = [0, *itertools.accumulate([len(x.gap) + len(x.body) for x in said.pieces])]
        spans = [(gaps[run.first] + run.start, gaps[run.after] + run.end) for run in runs]
        stops = [run.stop for run in runs]
        if runs and not stops[-1]:
            if (count := chat.taught[-1] + 1) < len(chat.messages):  # the rest teaches nothing
                return self.taught(chat._replace(messages=chat.messages[:count]))
            if not (ending := self._endings["tool_calls" in chat.messages[-1]]):
                raise TemplateError(
                    "it ends an answer with no token, and the model has no eos_token. Name one as "
                    "stop_tokens (--stop-token)"
                )
            text = text[: spans[-1][1]].rstrip() + ending
            spans[-1] = min(spans[-1][0], len(text) - len(ending)), len(text)
            stops[-1] = ending.strip()
        self.stop_tokens += [x for x in dict.fromkeys(stops) if x and x not in self.stop_tokens]
        return Rendered(text, spans)

    def prompt(self, chat: Chat) -> Rendered:
        """For predicting: an unanswered chat ends with the generation prompt."""
        return Rendered(self.text(chat, chat.messages[-1]["role"] != "assistant"), [])

    def text(self, chat: Chat, is_prompt: bool) -> str:
        """As the template writes it, with or without the generation prompt."""
        return self._speaker.say(chat._replace(taught=[]), is_prompt).text

    def encode(self, chats: Iterable[Rendered]) -> Iterator[tuple[Array, Array]]:
        """Each chat's ids, and whether each id counts in the loss.

        A chunk is tokenized on all cores while the next is taken from `chats`, and so rendered.
        """
        tokenize = partial(self._tokenizer.encode_batch, add_special_tokens=False)
        with ThreadPoolExecutor(1, "ortgrad-tokenize") as pool:
            started = ((x, pool.submit(tokenize, [text for text, _ in x])) for x in _chunks(chats))
            for (chunk, encodings), _ in itertools.pairwise(started):
                yield from map(self._counted, chunk, encodings.result())

    def _counted(self, chat: Rendered, encoding: Any) -> tuple[Array, Array]:
        """A token counts if any of its characters is in a span."""
        text, spans = chat
        offsets, counts = encoding.offsets, np.zeros(len(encoding), bool)
        for start, end in spans:
            first = bisect_right(offsets, start, key=itemgetter(1))
            if first < len(offsets) and self._special.match(text[offsets[first][0] : start]):
                first += 1  # the prompt's last token has only swallowed white space
            counts[first : bisect_left(offsets, end, key=itemgetter(0))] = True
        return np.array(encoding.ids, np.int32), counts

    def _runs(self, said: Said) -> list[_Run]:
        """Chats in which the template writes the same around their parts share the answer."""
        chat, turns = said.chat, [part[:2] for part in said.parts]
        key = (*[x[:2] for x in said.pieces], *turns, *chat.taught, repr(chat.variables))
        if (runs := self._layouts.get(key)) is None:
            if len(self._layouts) >= _CACHED_LAYOUTS:
                self._layouts.clear()
            runs = self._layouts[key] = self._find_runs(said)
        return runs

    def _find_runs(self, said: Said) -> list[_Run]:
        chat, pieces, groups = said.chat, said.pieces, _groups(said)
        stops = [self._stops.search(pieces[after].gap) for _, _, after in groups]
        cuts = [(turn, True) for turn, _, _ in groups]
        cuts += [(turn + 1, False) for (turn, _, _), x in zip(groups, stops, strict=True) if not x]
        shorter = dict(zip(cuts, self._template.beginnings(chat, cuts), strict=True))
        runs: list[_Run] = []
        openings: dict[int, str] = {}
        for (turn, first, after), stop in zip(groups, stops, strict=True):
            gap = pieces[first].gap
            if turn in openings:  # it goes on after a result, perhaps with another call
                start = len(gap) - marks.shared_length(gap[::-1], openings[turn][::-1])
                is_call = said.parts[pieces[first].part].kind == "call"
                start = self._token_around(gap, start)[1] if is_call else len(gap)
            else:
                start = self._prompt_end((shorter[turn, True] or self._plain_prompt)[-1].gap, gap)
                openings[turn] = gap[start:]
            if stop:
                end = stop.end()
            else:
                closing = _gap_after(shorter[turn + 1, False], pieces[after - 1].part)
                end = self._shared(closing, pieces[after].gap)
            runs.append(_Run(first, start, after, end, stop[0] if stop else None))
        return runs

    def _prompt_end(self, prompt: str, gap: str) -> int:
        """Where in the gap before a turn its generation prompt ends, or parts from the text."""
        if gap.startswith(prompt):
            return len(prompt)
        end = self._shared(prompt, gap)
        for token in [*self._special.finditer(prompt, end)][::-1]:  # they may meet again
            if (at := gap.rfind(token[0], end)) >= 0:
                end = at + self._shared(prompt[token.start() :], gap[at:])
                break
        return len(_HALF_A_TAG.sub("", gap[:end])) or len(gap)

    def _shared(self, one: str, other: str) -> int:
        """The length of their common beginning, in which no special token is cut."""
        return self._token_around(other, marks.shared_length(one, other))[0]

    def _token_around(self, text: str, at: int) -> tuple[int, int]:
        spans = (token.span() for token in self._special.finditer(text))
        return next(((start, end) for start, end in spans if start < at < end), (at, at))

    def _with_thought(self, said: Said, thought: str) -> Said:
        """Puts back the reasoning, which the served model writes after the generation prompt."""
        groups, pieces = _groups(said), [*said.pieces]
        turn, first, _ = next(group for group in groups if group[0] == groups[-1][0])
        [shorter] = self._template.beginnings(said.chat, [(turn, True)])
        prompt, gap = (shorter or self._plain_prompt)[-1].gap, pieces[first].gap
        opening, closing = self._speaker.reasoning.tags
        if prompt.rstrip().endswith(tag := opening.strip()):
            opening = prompt[prompt.rindex(tag) :]
        start = self._prompt_end(prompt, gap)
        empty = (x.span() for x in _EMPTY_THOUGHT.finditer(gap) if not gap[x.end() : start].strip())
        start, end = next(empty, (start, start))
        text = gap[:start] + opening + thought.strip() + closing + gap[end:].lstrip()
        added, rest = marks.pieces(text)
        pieces[first : first + 1] = added, pieces[first]._replace(gap=rest.gap)
        return said._replace(pieces=pieces)

    @cached_property
    def _plain_prompt(self) -> list[Piece]:
        """For a turn whose own prompt cannot be rendered, such as a greeting."""
        said = self._speaker.probe(ANSWER)
        return (said and self._template.beginnings(said.chat, [(1, True)])[0]) or marks.pieces("")

    @cached_property
    def _stops(self) -> re.Pattern[str]:
        return _any_of([*self._served, *map(str.strip, self._endings)])

    @cached_property
    def _endings(self) -> tuple[str, str]:
        """The stop token of an answer and that of a call, each with any white space before it."""
        answer = self._ending(ANSWER, QUESTION, self._served) or "".join(self._served[:1])
        call, result = self._speaker.calling(), {"role": "tool", "content": "R"}
        return answer, self._ending(call, result, [*self._served, answer.strip()]) or answer

    def _ending(self, turn: Message, following: Message, stops: list[str]) -> str:
        """A token that closes the turn or, in some templates, opens the next one."""
        alone, followed = self._speaker.probe(turn), self._speaker.probe(turn, following)
        if not alone:
            return ""
        part = alone.pieces[_groups(alone)[-1][2] - 1].part
        closing, gap = _gap_after(alone.pieces, part), _gap_after((followed or alone).pieces, part)
        opener = self._special.match(alone.text.removeprefix(self._bos).lstrip())
        if opener and opener[0] not in stops:  # some templates always end by opening a turn
            closing = closing.partition(opener[0])[0]
        size = self._shared(closing, gap)
        always, if_last = self._special.findall(closing[:size]), self._special.findall(closing)
        token, space = self._special.match(gap[size:].lstrip()), gap[:size].rstrip()
        after = [gap[len(space) : gap.index(token[0], size)] + token[0]] if token else []
        # A known stop is best. Of other tokens the last is the likeliest, as in </answer><end>.
        ranked = [x for x in always + after if x.strip() in stops] + always[::-1]
        ranked += [x for x in if_last if x in stops] + if_last[::-1] + after
        return next((x for x in ranked if x.strip() in stops or x.strip() not in self._inner), "")

    @cached_property
    def _inner(self) -> set[str]:
        """The tokens after which a turn may go on, such as the end of a thought or of one call."""
        call = self._speaker.calling()
        turns = ANSWER | {"reasoning": "R"}, call | {"tool_calls": call["tool_calls"] * 2}
        probes = filter(None, (self._speaker.probe(x, how=self._speaker.reasoning) for x in turns))
        gaps = [piece.gap for said in probes for piece in said.pieces[2:-1]]
        return {*self._special.findall("".join(gaps))}


def _chunks(chats: Iterable[Rendered]) -> Iterator[list[Rendered]]:
    """An empty one comes last, so that every other has a next."""
    chunk, size = [], 0
    for chat in chats:
        chunk.append(chat)
        if (size := size + len(chat.text) + 1) >= _CHUNK:
            yield chunk
            chunk, size = [], 0
    yield from (chunk, [])


def _groups(said: Said) -> list[tuple[int, int, int]]:
    """For each unbroken row of a taught turn's pieces: the turn, the first, and the one after."""
    turns: dict[int, int | None] = {}
    for turn, message in enumerate(said.chat.messages):
        for n in marks.parts_in(message):
            part = said.parts[n]
            is_taught = part.turn in said.chat.taught and part.kind != "tool's result"
            turns.setdefault(n, turn if is_taught else None)
    groups, first = [], 0
    for owner, row in itertools.groupby(turns.get(piece.part) for piece in said.pieces):
        after = first + len([*row])
        if owner is not None:
            groups.append((owner, first, after))
        first = after
    return groups


def _gap_after(pieces: list[Piece], part: int) -> str:
    return next((b.gap for a, b in itertools.pairwise(pieces) if a.part == part), "")


def _any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    longest_first = sorted(filter(str.strip, tokens), key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
