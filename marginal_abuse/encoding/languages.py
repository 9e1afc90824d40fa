"""Detect the languages of some texts, and choose encoders that read them. It loads no torch.

configs/encoders.yaml names the encoders.
"""

import logging
import re
from collections import Counter
from collections.abc import Iterable
from functools import cache
from typing import Any

import yaml

from marginal_abuse.presets import CONFIGS

logger = logging.getLogger(__name__)

Texts = Iterable[str | None]

_ENCODERS = yaml.safe_load((CONFIGS / "encoders.yaml").read_bytes())
AUTO_ENCODERS = "auto-small", "auto-base"
"""The names that stand for an encoder that suits the texts' languages."""


@cache
def _detector() -> Any:
    """Return the language detector, which takes half a second to load."""
    from py3langid.langid import MODEL_FILE, LanguageIdentifier

    return LanguageIdentifier.from_model_file(MODEL_FILE, norm_probs=True)


def language_of(text: str) -> tuple[str | None, float]:
    """Return the ISO 639 code of a text's first 300 characters, or None, and how sure that is."""
    # Links, mentions, hashtags and placeholders such as <user> look alike in every language.
    words = re.sub(r"(?a)https?://\S+|[@#<]\w+>?", " ", text[:300])
    language, confidence = _detector().classify(words)
    is_known = confidence > 0.2 and language != "zxx"  # which is the code for no language
    return language if is_known else None, confidence


def language_shares(texts: Texts) -> dict[str, float]:
    """Return each language's share of the texts by its ISO 639 code, the largest first.

    It reads the first 300 characters of up to 1,000 distinct texts, whatever their order. A text
    counts by how sure the detector is of it, so "ok", emoji and links count for nothing. If no text
    has a language, the result is empty. The detector does not know Hindi in Latin letters: it takes
    such texts for various other languages, and a fifth of them among English ones can go unnoticed.
    """
    starts = sorted({text[:300] for text in texts if text})
    weights: Any = Counter()
    for text in starts[:: len(starts) // 1000 + 1]:
        language, confidence = language_of(text)
        if language:
            weights[language] += confidence
    return {language: weight / weights.total() for language, weight in weights.most_common()}


def shortlist(texts: Texts, gpu: bool) -> list[str]:
    """Return the encoders worth trying on these texts, with or without a GPU, cheapest first.

    English texts get the English encoders, and other languages the multilingual ones. A mixture
    gets both, the multilingual ones first.
    """
    kinds = _suitable_kinds(language_shares(texts))
    return [name for kind in kinds for name in _ENCODERS[kind]["gpu" if gpu else "cpu"]]


def choose_encoder(name: str, texts: Texts) -> str:
    """Return the encoder that one of `AUTO_ENCODERS` stands for on these texts, or else `name`."""
    if name not in AUTO_ENCODERS:
        return name
    shares = language_shares(texts)
    kind = _suitable_kinds(shares)[0]
    if kind != "english":
        logger.info(
            f"The texts' main language seems to be {next(iter(shares))!r}, and "
            f"{shares.get('en', 0):.0%} are in English, so {name} is {_ENCODERS[kind][name]}."
        )
    return _ENCODERS[kind][name]


def _suitable_kinds(shares: dict[str, float]) -> list[str]:
    """Return those of `multilingual` and `english` that suit these languages' shares, best first.

    Less than a tenth is ignored, since 4% of English chat passes for other languages.
    """
    english = shares.get("en", 0)
    if english > 0.9 or not shares:
        return ["english"]
    return ["multilingual", "english"] if english > 0.1 else ["multilingual"]
