"""The sentences of users' text, and its characters that would break an output or a library."""

import re

import regex

# Control characters, and the marks that reverse the direction of what follows them.
CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
# How a cell starts that a spreadsheet would run as a formula.
FORMULA = r"^(?:\s*[=+\-@＝＋－＠]|[\t\r])"
SENTENCE = regex.compile(
    r"""\S.*?(?:
        \p{STerm} [\p{Pe}\p{Pf}"']* (?=\s)  # A stop ends a sentence before a space,
      | [^\P{STerm}.!?]+ [\p{Pe}\p{Pf}]*  # or with none, in scripts that have their own,
      | [!?] (?=[\p{Lu}\p{Lo}]) | (?<=\p{Ll}{2}) \. (?=\p{Lu})  # or where a new one plainly starts.
      | (?=[\r\u2028\u2029]) | $  # So does the end of a line.
    ) (?: (?<! \b (?:\p{Lu}|[DFHJMS]r[as]?|Ms|St|Prof) \. ) | (?![ ]*\p{Lu}) )  # Not: Dr. J. Doe
    """,
    regex.MULTILINE | regex.VERBOSE,
)


def mend_surrogates(text: str) -> str:
    """Return a text with any half of an emoji replaced, since polars and tokenizers refuse it."""
    if text.isascii():
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
