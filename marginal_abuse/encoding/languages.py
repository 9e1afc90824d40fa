"""Detect the languages of some texts, and choose encoders that read them. It loads no torch.

configs/encoders.yaml names the encoders. Each reads `english`, or `many` languages.
"""

import logging
import re
from collections import defaultdict
from collections.abc import Iterable

import yaml

from marginal_abuse.presets import CONFIGS

logger = logging.getLogger(__name__)

Texts = Iterable[str | None]

_ENCODERS = yaml.safe_load((CONFIGS / "encoders.yaml").read_bytes())
AUTO_ENCODERS = tuple(_ENCODERS["auto"])
"""The names that stand for an encoder that suits the texts' languages."""

# Links, mentions, hashtags and placeholders such as <user> look alike in every language.
_MARKUP = r"(?a)https?://\S+|[@#]\w+|<\w+>"
_MINORITY = 0.1  # a smaller share is ignored: up to 7% of English chat passes for other languages


def language_shares(texts: Texts) -> dict[str, float]:
    """Return each language's share of the texts by its ISO 639 code, the largest first.

    It reads the first 300 characters of up to 1,000 distinct texts, whatever their order. A text
    counts by how sure the detector is of it, so "ok", emoji and links count for nothing. If no text
    has a language, the result is empty.
    """
    from py3langid.langid import MODEL_FILE, LanguageIdentifier

    detector = LanguageIdentifier.from_model_file(MODEL_FILE, norm_probs=True, min_confidence=0.2)
    starts = sorted({text[:300] for text in texts if text})
    weights: dict[str, float] = defaultdict(float)
    for text in starts[:: len(starts) // 1000 + 1]:
        language, confidence = detector.classify(re.sub(_MARKUP, " ", text))
        if language not in ("und", "zxx"):  # undetermined, and no language
            weights[language] += confidence
    total = sum(weights.values())
    return {code: weights[code] / total for code in sorted(weights, key=lambda c: -weights[c])}


def shortlist(texts: Texts, gpu: bool) -> list[str]:
    """Return the encoders worth trying on these texts, with or without a GPU, cheapest first.

    English texts get the English encoders, and other languages the multilingual ones. A mixture
    gets both, the multilingual ones first.
    """
    return [
        encoder["name"]
        for kind in _suitable_kinds(language_shares(texts))
        for encoder in _ENCODERS["shortlist"]
        if encoder["reads"] == kind and (gpu or not encoder["needs_gpu"])
    ]


def choose_encoder(name: str, texts: Texts) -> str:
    """Return the encoder that one of `AUTO_ENCODERS` stands for on these texts, or else `name`."""
    if name not in AUTO_ENCODERS:
        return name
    shares = language_shares(texts)
    kind = _suitable_kinds(shares)[0]
    chosen = _ENCODERS["auto"][name][kind]
    if kind == "many":
        detected = ", ".join(
            f"{code} {share:.0%}" for code, share in shares.items() if share > 0.02
        )
        logger.info(
            f"The texts are not all in English (detected: {detected}), so the encoder is {chosen}. "
            "--encoder names another, or for with_text its own setting `encoder`."
        )
    return chosen


def _suitable_kinds(shares: dict[str, float]) -> list[str]:
    """Return the kinds of encoder, of `many` and `english`, that suit these shares, best first."""
    english = shares.get("en", 0)
    if not shares or english >= 1 - _MINORITY:
        return ["english"]
    return ["many", "english"] if english >= _MINORITY else ["many"]
