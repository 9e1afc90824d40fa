"""The senses in which texts count as the same: exact, near and disguised copies.

Exact copies differ at most in case and spacing. They share a split, and are labelled only once.
Near copies may also differ in punctuation, symbols, mentions, links and Unicode's variant forms.
Disguised copies may also have look-alike letters, and digits for letters. A model that has learnt
from a text is not judged on a copy of any kind.

`items` is a table with a `text` column. `context` names its columns that a model reads beside the
text, such as the post that it replies to.
"""

import hashlib
from collections.abc import Callable, Sequence
from functools import partial, wraps
from typing import Any

import polars as pl

from marginal_abuse.data.annotations import joined_context
from marginal_abuse.normalise import plain_letters

_MENTION_OR_LINK = r"@\w+|<user>|https?://\S+|<url>"
# U+0307 is the dot that a Turkish capital İ leaves behind in lower case.
_NOT_A_WORD = r"[^\p{L}\p{M}\p{N}]|[\p{Variation_Selector}\x{307}]"
_PUNCTUATION_OR_SPACE = r"[\p{P}\s\p{Cf}\p{Variation_Selector}]"


def _in_parts(convert: Callable[[pl.Series], pl.Series]) -> Callable[[pl.Series], pl.Series]:
    """Return `convert`, applied to some megabytes at a time, since each step copies the texts."""

    @wraps(convert)
    def converted(texts: pl.Series) -> pl.Series:
        step = rows_at_once(texts.str.len_bytes().max())
        return pl.concat(convert(texts[k : k + step]) for k in range(0, len(texts) or 1, step))

    return converted


def rows_at_once(longest: Any) -> int:
    """Return how many texts take little memory together, if none has over `longest` bytes."""
    return max(2**23 // (longest or 1), 1)


@_in_parts
def exact_text(texts: pl.Series) -> pl.Series:
    """Return each text in lower case with single spaces, or null for an empty text.

    Exact copies share this form. Splits are drawn by it and stored runs hold hashes of it, so it
    must never change.
    """
    spaced = texts.str.to_lowercase().str.replace_all(r"\s\s+|[^\S ]", " ")
    return spaced.str.strip_chars().replace("", None)


@_in_parts
def near_text(texts: pl.Series) -> pl.Series:
    """Return what the near copies of each text share, or null for an empty text.

    That is its letters and digits. A text that has none goes by its emoji, mentions and links,
    and one of punctuation alone matches only its exact copies. Like `exact_text`, it must never
    change.
    """
    plain = texts.str.normalize("NFKC").str.to_lowercase()
    words = plain.str.replace_all(_MENTION_OR_LINK, "").str.replace_all(_NOT_A_WORD, "")
    words = words.str.to_uppercase()  # which also joins ß with ss, and ς with σ
    symbols = plain.str.replace_all(_PUNCTUATION_OR_SPACE, "")
    return words.replace("", None).fill_null(symbols.replace("", None)).fill_null(exact_text(texts))


@_in_parts
def skeleton(texts: pl.Series) -> pl.Series:
    """Return what the disguised copies of each text share, or null for an empty text."""
    plain = pl.Series((text and plain_letters(text, {}) for text in texts), dtype=pl.String)
    return near_text(plain.alias(texts.name)).str.replace_many([*"013457L"], [*"OIEASTI"])


def exact_keys(items: pl.DataFrame, context: Sequence[str] = ()) -> pl.Series:
    """Return a string that items share if their texts and contexts are exact copies.

    The context counts, since the same words may mean something else in reply.
    """
    texts = items["text"].fill_null("")
    before = joined_context(items, context)
    return exact_text(texts if before is None else before + " \0 " + texts).fill_null("")


def near_keys(
    items: pl.DataFrame,
    context: Sequence[str] = (),
    form: Callable[[pl.Series], pl.Series] = near_text,
) -> pl.Series:
    """Return a string that items share if their texts and contexts are near copies."""
    texts = form(items["text"].fill_null("")).fill_null("")
    before = joined_context(items, context)
    return texts if before is None else form(before).fill_null("") + "\0" + texts


skeleton_keys = partial(near_keys, form=skeleton)
"""The same for disguised copies."""


def text_hashes(items: pl.DataFrame, context: Sequence[str] = ()) -> pl.Series:
    """Return `exact_keys` as hashes of eight bytes."""
    return hashed(exact_keys(items, context))


@_in_parts
def hashed(keys: pl.Series) -> pl.Series:
    """Return eight bytes for each string, which are the same on any machine and in any release."""
    digests = [hashlib.blake2b(key.encode(), digest_size=8).digest() for key in keys]
    return pl.Series("key", digests, dtype=pl.Binary)
