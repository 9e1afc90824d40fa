"""Undo the disguises that any reader sees through, and leave other text as it is.

- Variant and invisible characters go by Unicode's NFKC, character names and ignorable characters.
- Look-alike letters go by Unicode's confusables, into the script of the word or of the text.
- `1d10t`, `i.d.i.o.t` and `id iot` become the likeliest word in a lexicon.

Other scripts, emoji, links, prices, numbers and codes such as `mp3` stay. The price is that
`N.A.T.O.` loses its inner dots, Hausa's `ɗ` its hook, and a code that looks like a word, such as
`Day5`, its digits. Misspellings, accents and `idi*t` are left to the model.

Stored models rely on what this does. A change of its results needs a new `VERSION`, and the old
rules must stay for the models that name them.

A lexicon has the cost of each lower-case word that an encoder knows: about minus the log of its
share of all words. It settles what is ambiguous, such as whether `1` stands for `i` or for `l`.
"""

import math
import unicodedata
from collections.abc import Callable, Iterable, Mapping
from functools import cache, lru_cache
from itertools import islice, product

import regex

VERSION = 1
Lexicon = Mapping[str, float]
Reading = tuple[str, bool]  # a word without its disguise, and whether it plainly had one

_COMMON = 11.5  # the cost of about the 10,000th word
_VERY_COMMON = 6.5  # and of the 60th
_LONGEST_WORD = 16
_LINK = r"https?://\S+|www\.\S+|(?<![\w.])[\w.]+(?:@\w+\.\w+|\w\.[a-z]{2,3}/\S+)"
_CHARACTER = regex.compile(
    r"""
    (?: (?<!\p{RI})(?:\p{RI}{2})++(?!\p{RI})  # Leave flags,
      | \N{WAVING BLACK FLAG}[\U000E0020-\U000E007F]{3,7}
      | \p{ExtPict}\uFE0F | (?<=[\d#*])\uFE0F(?=\u20E3)
      | (?<=\p{ExtPict}[\uFE0F\p{EMod}]?)\u200D(?=\p{ExtPict})  # other emoji,
      | (?<=[\p{L}\p{M}])(?<![\p{Cased}\p{Inherited}])[\u200C\u200D](?=\P{Cased})  # Persian ZWNJ,
      | [\p{No}´¨¯™№\u0E33\u0EB3]  # and what NFKC would spoil: 10², 1½, it´s, a Thai vowel.
    )(*SKIP)(*FAIL)
    | [^\x00-\x7F]
    """,
    regex.VERBOSE,
)
_INVISIBLE = regex.compile(r"\p{Default_Ignorable_Code_Point}")
_LETTER_NAME = regex.compile(r"(?:.*LATIN|REGIONAL).* (?:LETTER|CAPITAL) ([A-Z])")
# Lines through a letter, and heaps of marks on it. No language writes either.
_DECORATION = regex.compile(r"[\u0305\u0332-\u033F\u0488\u0489]|(?<=\p{Cased})[\u0300-\u036F]{2,}+")
_LETTERS = regex.compile(rf"(?:{_LINK}|[@<][0-z]++(?!\w))(*SKIP)(*FAIL)|[\p{{Cased}}\p{{Lisu}}]+")
_ONE_SCRIPT = regex.compile(
    r"\p{Latin}+|\p{Cyrillic}+|\p{Greek}+|[^\p{Latin}\p{Cyrillic}\p{Greek}]+"
)
_ALPHABETS = regex.compile("[А-я]"), regex.compile("[Α-ω]")

_STANDS_FOR = {
    "0": "o", "1": "il", "3": "e", "4": "a", "5": "s", "6": "g", "7": "t", "8": "b", "9": "g",
    "@": "a", "$": "s", "!": "i", "|": "li",
}  # fmt: skip
_IN_WORD = r"[\p{L}\p{M}\d@$]"
_WITH_DIGITS = regex.compile(
    rf"""(?:{_LINK}|\d+[.,:]\d+|(?<!\w)\p{{Lu}}{{1,3}}\$\d+\b)(*SKIP)(*FAIL)  # A$5 is a price
    | (?<!{_IN_WORD}) (?=\p{{L}}*+(?:[\d@$]|[!|][\w$])) (?:{_IN_WORD}|\|(?=\w))
      (?:{_IN_WORD}|[!|](?=[\w$]))*+""",
    regex.VERBOSE,
)
_NUMBER_OR_CODE = regex.compile(
    r"\$?(?!0\p{L})\d+\p{L}{0,2}\d*|\p{Lu}{1,2}\d+|\p{Lu}{2}\d+\p{Ll}+|(?=.*[689])...|.."
)
_DIGIT_INSIDE = regex.compile(r"(?=(?:\P{L}*\p{L}){3})[^@].*?(?<=\p{L})(?:[013457$@]+|99)\p{Ll}.*")
_SIGN = r"[\p{P}\p{S}]"
_LONE = r"(?P<letter>\p{Cased}|[\d@$](?!\d)) (?!\p{L}|\p{N}(?!\d))"
_SPELT_OUT = regex.compile(
    rf"""(?:{_LINK})(*SKIP)(*FAIL)
    | (?<![\p{{L}}\p{{N}}]|\p{{L}}['’]) {_LONE}
      (?: (?: [.\-_*]{{1,3}} {_LONE} ){{1,200}}
        | (?!['’]) (?P<gap>{_SIGN}{{1,3}}?) {_LONE} (?: (?P=gap) {_LONE} ){{0,200}}
        | (?= (?P<space>(?:[ ]?[.\-_*])?\s) )
          (?: (?P=space) {_LONE} (?![.\-_*]\w|['’](?!s\b)\w) ){{1,200}}
        | (?: (?P<space>[ ]{{2}}) {_LONE} ){{3,200}}
      )""",
    regex.VERBOSE,
)
_PIECES = regex.compile(
    rf"""(?:{_LINK})(*SKIP)(*FAIL)
    | (?<![\w'’]) (?P<piece>\p{{L}}++) (?: [ .\-_*] (?P<piece>\p{{L}}++) ){{1,200}} (?![\d'’])""",
    regex.VERBOSE,
)


def normalise(text: str, lexicon: Lexicon) -> str:
    """Return the text in plain letters, with each word in one script and in one piece."""
    text = plain_letters(text, lexicon)
    text = _undisguised(text, _SPELT_OUT, _joined, lexicon)
    text = _undisguised(text, _WITH_DIGITS, _in_letters, lexicon)
    mended = _PIECES.sub(lambda found: _mended(found, lexicon, is_wary=True), text)
    if len(text) - len(mended) > max(1, len(text) / 30):  # so many words are broken on purpose
        return _PIECES.sub(lambda found: _mended(found, lexicon, is_wary=False), text)
    return mended


def plain_letters(text: str, lexicon: Lexicon) -> str:
    """Return the text with no variant, invisible or look-alike characters."""
    if text.isascii():
        return text
    text = unicodedata.normalize("NFC", _CHARACTER.sub(lambda found: _plain(found[0]), text))
    return _unmixed(_DECORATION.sub("", text), lexicon)


def lexicon_of(words: Iterable[str]) -> Lexicon:
    """Return the lexicon of words that go from the commonest down, with costs by Zipf's law."""
    ranked = dict.fromkeys(word.lower() for word in words if len(word) > 1 and word.isalpha())
    return {word: math.log(10 * rank) for rank, word in enumerate(ranked, 1)}


def _cost(word: str, lexicon: Lexicon) -> float:
    """Return how unlikely a word is. A lone letter may be one, and an unknown one goes by size."""
    if len(word) == 1:
        return 5.5 if word in "aAiIy" else 7.5
    return lexicon.get(word.lower(), 9 + 2.4 * len(word))


# Unicode


@lru_cache(4096)
def _plain(character: str) -> str:
    """Return a character's ordinary form, which is empty for an invisible one."""
    plain = _INVISIBLE.sub("", unicodedata.normalize("NFKC", character))
    if len(plain) != 1 or plain < "\u0250":  # below that are the letters of living languages
        return plain
    if named := _LETTER_NAME.fullmatch(unicodedata.name(plain, "")):  # small capitals, and boxes
        return named[1].lower()
    return plain.translate(_look_alikes()[0]) if regex.match(r"\p{Latin}", plain) else plain


@cache
def _look_alikes() -> list[dict[int, str]]:
    """Return the tables that `str.translate` takes: into Latin, Cyrillic and Greek letters.

    They come from Unicode's confusables (UTS 39).
    """
    from confusable_homoglyphs.confusables import confusables_data

    latin = {}
    for letter, others in confusables_data.items():
        if len(letter) == 1 and letter >= "\u0250" and _LETTERS.match(letter):
            for other in others:
                if alike := regex.fullmatch(r"([A-Za-z])\p{M}*", other["c"]):
                    latin[letter] = alike[1].replace("l", "I") if letter.isupper() else alike[1]
    # `т` passes for `t`, as `Т` does for `T`. But `μg` is not `mg`.
    latin |= {k.lower(): v.lower() for k, v in latin.items() if k.lower() not in {*latin, "μ"}}
    back = ({v: k for k, v in latin.items() if script.match(k)} for script in _ALPHABETS)
    return [*map(str.maketrans, (latin, *back))]


def _unmixed(text: str, lexicon: Lexicon) -> str:
    """Return the text with look-alike letters in the script of the word or the text around them."""
    words = _LETTERS.findall(text)
    if all(word < "\u0250" for word in map(max, words)):
        return text
    to_latin, *from_latin = _look_alikes()
    has_mixed = not all(map(_ONE_SCRIPT.fullmatch, words))
    foreign = [word.translate(to_latin).lower() for word in words if max(word) >= "\u0250"]
    # Short Russian or Greek texts can consist of look-alikes too, so there must be more to it.
    is_latin = all(map(str.isascii, foreign)) and (
        (_most(map(str.isascii, "".join(words))) and (has_mixed or len({*foreign}) == 1))
        or (has_mixed and _most(len(word) == 1 or word in lexicon for word in foreign))
    )

    def respelt(found: regex.Match[str]) -> str:
        """Return a word in the script that it most likely stands for."""
        word = found[0]
        latin = word.translate(to_latin)
        if _ONE_SCRIPT.fullmatch(word):
            is_known = latin.lower() in lexicon and word.lower() not in lexicon
            return latin if is_latin and (has_mixed or is_known) else word
        readings = [latin if is_latin else word, *map(word.translate, from_latin), latin]
        return min(readings, key=lambda it: (not _ONE_SCRIPT.fullmatch(it), _cost(it, lexicon)))

    return _LETTERS.sub(respelt, text)


def _most(truths: Iterable[bool]) -> bool:
    return sum(2 * truth - 1 for truth in truths) > 0


# Digits and separators


def _undisguised(
    text: str,
    pattern: regex.Pattern[str],
    read: Callable[[regex.Match[str], Lexicon], Reading],
    lexicon: Lexicon,
) -> str:
    """Return the text with the words that match a `pattern` as `read` gives them.

    A doubtful word, such as `50` or `a.m`, changes only if other words, and a quarter of the text,
    are plainly so disguised.
    """
    readings = {found.span(): read(found, lexicon) for found in pattern.finditer(text)}
    if not (sizes := [end - start for (start, end), (_, sure) in readings.items() if sure]):
        return text
    is_widespread = len(sizes) > 1 and 4 * sum(sizes) >= len(text)

    def chosen(found: regex.Match[str]) -> str:
        reading, is_sure = readings[found.span()]
        return reading if is_sure or is_widespread else found[0]

    return pattern.sub(chosen, text)


def _in_letters(found: regex.Match[str], lexicon: Lexicon) -> Reading:
    """Return the `Reading` of a word in which digits or signs may stand for letters."""
    word = found[0]
    if len(word) > 2 * _LONGEST_WORD or (not word.strip("0123456789$") and len(word) > 5):
        return word, False
    spellings = islice(product(*(_STANDS_FOR.get(sign, sign) for sign in word)), 32)
    best = min(map("".join, spellings), key=lambda spelling: _cost(spelling, lexicon))
    best = best.upper() if word.isupper() and sum(map(str.isalpha, word)) > 1 else best
    best = plain_letters(best, lexicon)  # in the word's own script
    if not all(map(_ONE_SCRIPT.fullmatch, _LETTERS.findall(best))):
        return word, False
    cost = lexicon.get(best.lower(), math.inf)
    is_shouted = word.isupper() and not found.string.endswith("#", 0, found.start())
    is_inside = _DIGIT_INSIDE.fullmatch(word.lower() if is_shouted else word) and "!" not in word
    is_sure = bool(is_inside or cost < _COMMON) and not _NUMBER_OR_CODE.fullmatch(word)
    if word.isdecimal():
        is_ending = found.string.endswith(("'", "’"), 0, found.start())  # it'5
        is_word = cost < (_COMMON if len(word) > 2 else _VERY_COMMON + 2) or word in ("1", "4")
        return best if is_word or is_ending else word, is_sure
    if cost == math.inf and (kept := regex.search(r"^@.+|\d*[2689]\d*$", word)):  # covid19
        best = best[: kept.start()] + kept[0]
    return best, is_sure


def _joined(found: regex.Match[str], lexicon: Lexicon) -> Reading:
    """Return the `Reading` of single letters with something between them."""
    letters = "".join(found.captures("letter"))
    if 2 * sum(map(str.isalpha, letters)) <= len(letters):
        return found[0], False
    least = 4 if letters.isascii() else 5  # Russian has many words of one letter
    is_abbreviation = found.string.startswith(".", found.end()) and "." in found[0]
    is_known = len(letters) > 2 and _cost(letters, lexicon) < _COMMON and not is_abbreviation
    words = normalise(letters, lexicon)
    if found["space"] and "  " not in found.string[found.end() : found.end() + 2]:
        words = _segmented(words, lexicon)  # no wider gap shows where a word ends
    elif found["space"] and words.lower() not in lexicon and words[1:].lower() in lexicon:
        words = f"{words[0]} {words[1:]}"
    return words, is_known or len(letters) >= least


def _segmented(letters: str, lexicon: Lexicon) -> str:
    """Return the letters cut into the words that cost least."""
    best = [(0.0, "")]  # the cost and the words, up to each letter
    if letters[0] in "aAiI":  # likelier the word before than the start of an unknown one
        best.append((2.0, letters[0]))
    for end in range(len(best), len(letters) + 1):
        options = []
        for start in range(max(end - _LONGEST_WORD, 0), end):
            cost, before = best[start]
            word = letters[start:end]
            options.append((cost + _cost(word, lexicon), f"{before} {word}"))
        best.append(min(options))
    return best[-1][1].lstrip()


def _mended(found: regex.Match[str], lexicon: Lexicon, is_wary: bool) -> str:
    """Return neighbouring words, joined where they are likelier to be the pieces of one.

    If it `is_wary`, that must be a known word, and far likelier.
    """
    pieces = found.captures("piece")
    costs = [_cost(piece, lexicon) for piece in pieces]
    gaps = ["", *(found.string[end] for end in found.ends("piece")[:-1])]
    best = [(0.0, "")]  # the cost and the words, up to each piece
    for last, word in enumerate(pieces):
        options = [(best[last][0] + costs[last], best[last][1] + gaps[last] + word)]
        n_spaces = 0
        for first in reversed(range(last)):
            word = pieces[first] + word
            n_spaces += gaps[first + 1] == " "
            if len(word) > _LONGEST_WORD:
                break
            is_initials = len(word) == last - first + 1
            if is_initials or ((is_wary or n_spaces) and word.lower() not in lexicon):
                continue
            if is_wary and n_spaces and min(costs[first : last + 1]) <= _VERY_COMMON:
                continue
            cost = _cost(word, lexicon) + (10 if is_wary else 2) * max(n_spaces, 1)
            options.append((best[first][0] + cost, best[first][1] + gaps[first] + word))
        best.append(min(options))
    return best[-1][1]
