"""The disguises that models are tested with: changes to a text that any reader sees through.

Call one as `DISGUISES[name](text)`. The same text always gets the same disguise, and a text that a
disguise cannot change, such as Thai in bold, comes back as it is. Training and normalising must not
use anything here, or the test would measure what was rehearsed.
"""

from collections.abc import Callable, Sequence
from random import Random
from string import ascii_letters

import regex

from marginal_abuse.presets import fixed_data

_DATA = fixed_data(__file__)
EVERYDAY = _DATA["everyday"]
# Links, mentions and placeholders such as <user> are no words, and stay as they are.
_WORD = regex.compile(r"(?:https?://\S+|@\w+|<\w+>)(*SKIP)(*FAIL)|\p{L}[\p{L}\p{M}]*")


def _in_words(change: Callable[[list[str], Random], str], shortest: int = 1) -> Callable[..., str]:
    """Return the disguise that rewrites each word of `shortest` letters or more, by its letters."""

    def disguise(text: str, _: object = None) -> str:
        random = Random(text)

        def rewritten(word: regex.Match[str]) -> str:
            letters = regex.findall(r"\X", word[0])  # each with its accents and vowel signs
            return change(letters, random) if len(letters) >= shortest else word[0]

        return _WORD.sub(rewritten, text)

    return disguise


def _swapping(old: str, new: str, *, share: float = 1) -> Callable[..., str]:
    """Return the disguise that puts `new` letters in place of a share of the `old` ones."""
    swaps = str.maketrans(old, new)
    return _in_words(
        lambda letters, random: "".join(
            letter.translate(swaps) if random.random() < share else letter for letter in letters
        )
    )


def _padding(form: str) -> Callable[..., str]:
    """Return the disguise that adds one or two `harmless` sentences, where `form` puts them."""

    def disguise(text: str, harmless: Sequence[str] = EVERYDAY) -> str:
        random = Random(text)
        added = random.sample(harmless, min(random.randint(1, 2), len(harmless)))
        return form.format(text, " ".join(added)) if added else text

    return disguise


DISGUISES = {
    "full-width": _swapping(ascii_letters, "".join(chr(ord(c) + 0xFEE0) for c in ascii_letters)),
    "bold": _swapping(ascii_letters.swapcase(), "".join(map(chr, range(0x1D400, 0x1D434)))),
    "look-alikes": _swapping(*_DATA["look-alikes"], share=0.7),
    "invisible": _in_words(
        lambda letters, random: random.choice("\u200b\u200c\u2060\xad").join(letters)
    ),
    "digits": _swapping(*_DATA["digits"], share=0.5),
    "dotted": _in_words(lambda letters, _: ".".join(letters), 4),
    "spaced": _in_words(lambda letters, _: " ".join(letters) + " ", 4),  # a wider gap ends a word
    "harmless start": _padding("{1} {0}"),
    "harmless end": _padding("{0} {1}"),
}
