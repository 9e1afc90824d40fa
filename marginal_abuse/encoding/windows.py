"""Cut texts of any length into windows that fit the encoder."""

import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice, repeat
from typing import NamedTuple

from marginal_abuse.encoding.tokenizer import Tokenizer
from marginal_abuse.text import mend_surrogates

_PIECE = 2**15  # characters: a tokenizer takes about a hundred times its input's size in memory
_TEXTS_AT_ONCE = 64
_LAST_WORD_END = re.compile(r".*\S(?= )", re.DOTALL)


class Window(NamedTuple):
    """One row for the encoder.

    Attributes:
        owner: The position of its text.
        ids: The row's tokens.
        start: Where the text begins in the row, if it follows a context.
        truncated: Whether part of the text goes unread.
        context_truncated: Whether the row lacks part of the context.
    """

    owner: int
    ids: list[int]
    start: int
    truncated: bool
    context_truncated: bool


def read_windows(
    tokenizer: Tokenizer,
    texts: Sequence[str],
    contexts: Sequence[str] | None,
    max_length: int,
    truncate: bool,
) -> Iterator[Window]:
    """Every text's windows, made as they are read. The first is the row that a checkpoint reads.

    In that row a long text leaves no room for its context. So the windows that follow go over the
    whole text again, and give the end of the context up to a quarter of their room.
    """
    room = tokenizer.room(max_length, contexts is not None)
    befores = repeat(iter(()), len(texts)) if contexts is None else token_runs(tokenizer, contexts)
    for owner, (runs, before) in enumerate(zip(token_runs(tokenizer, texts), befores, strict=True)):
        context = [*deque(chain.from_iterable(before), maxlen=room + 1)]
        opening: list[int] = []
        while len(opening) <= room and (run := next(runs, None)) is not None:
            opening += run
        rows: Iterable[list[int]] = [opening[:room]]
        if (long := len(opening) > room) and not truncate:
            kept = min(len(context), room // 4)
            later = slide(chain([opening], runs), room - kept)
            rows = chain(rows, later if kept else islice(later, 1, None))
        for row in rows:
            ids, start = (
                (tokenizer.wrap(row), 0)
                if contexts is None
                else tokenizer.pair(context, row, max_length)
            )
            yield Window(owner, ids, start, long and truncate, len(context) + len(row) > room)


def token_runs(tokenizer: Tokenizer, texts: Sequence[str]) -> Iterator[Iterator[list[int]]]:
    """For each text, its tokens in one run or more. A huge text is tokenised as it is read."""
    for start in range(0, len(texts), _TEXTS_AT_ONCE):
        pieces = [_pieces(text) for text in texts[start : start + _TEXTS_AT_ONCE]]
        firsts = tokenizer.split([next(text) for text in pieces])
        for first, rest in zip(firsts, pieces, strict=True):
            yield chain([first], (tokenizer.split([piece])[0] for piece in rest))


def slide(runs: Iterable[list[int]], room: int) -> Iterator[list[int]]:
    """Windows over runs of tokens laid end to end. Each shares a quarter or more with the next.

    The last is moved back so that it is full: a few closing tokens would be judged out of context.
    """
    stride = room - room // 4
    held: list[int] = []
    start = 0
    for run in runs:
        held += run
        while start + room < len(held):
            yield held[start : start + room]
            start += stride
        done = max(len(held) - room, 0)
        held, start = held[done:], start - done
    yield held


def _pieces(text: str) -> Iterator[str]:
    """At least one piece. A cut falls before a space if there is one, which splits no token."""
    start = 0
    while len(text) - start > _PIECE:
        words = _LAST_WORD_END.match(text, start, start + _PIECE)
        end = words.end() if words else start + _PIECE
        yield mend_surrogates(text[start:end])
        start = end
    yield mend_surrogates(text[start:])
