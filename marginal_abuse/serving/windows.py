"""Cut texts of any length into windows that fit the encoder."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

from marginal_abuse.encoding.tokenizer import Tokenizer
from marginal_abuse.text import mend_surrogates

_PIECE = 2**15  # characters: a tokenizer takes about a hundred times its input's size in memory
_TEXTS_AT_ONCE = 64
_LAST_WORD_END = re.compile(r".*\S(?= )", re.DOTALL)


def text_windows(
    tokenizer: Tokenizer, texts: Sequence[str], room: int
) -> Iterator[Iterator[list[int]]]:
    """For each text, its windows of at most `room` tokens. They are made as they are read."""
    for start in range(0, len(texts), _TEXTS_AT_ONCE):
        pieces = [_pieces(text) for text in texts[start : start + _TEXTS_AT_ONCE]]
        firsts = tokenizer.split([next(text) for text in pieces])
        for first, rest in zip(firsts, pieces, strict=True):
            later = (tokenizer.split([piece])[0] for piece in rest)
            yield slide(chain([first], later), room)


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
