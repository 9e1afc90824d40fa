"""Which method is expected to be best, and separately, how sure that is."""

from dataclasses import dataclass
from typing import Any

from marginal_abuse.reports.study_tables import NAMES
from marginal_abuse.study.statistics import SIGNS, Gain

MATTERS = {"pr_auc": 0.01, "roc_auc": 0.005, "cross_entropy": 0.005}  # the smallest useful gains
CONFIRMED, LIKELY = "confirmed", "likely"
NO_DIFFERENCE, TOO_LITTLE = "no difference that matters", "too little data to tell"
_LIKELY_P = 0.4  # two-sided: luck alone gives such a lead in one study of five


@dataclass(frozen=True)
class Evidence:
    """What a verdict rests on.

    Attributes:
        baseline: The method that the others must beat.
        metric: The figure that decides.
        figures: Each method's figure on the items that judge.
        gains: Each other method's gain over the baseline on those items.
        n_items: How many they are.
        items: What they are: `test`, `labelled` (all, in folds) or `gold`.
        validation: Each method's figure on validation items, if those choose the leader.
        n_validation: How many they are.
        one_seed: Whether the lack of a second seed is why there are no intervals.
    """

    baseline: str
    metric: str
    figures: dict[str, float]
    gains: dict[str, Gain]
    n_items: int
    items: str = "labelled"
    validation: dict[str, float] | None = None
    n_validation: int = 0
    one_seed: bool = False


def best_of(figures: dict[str, float], metric: str, but: str | None = None) -> str:
    """The method with the best figure. A tie goes to the first, which is the baseline."""
    return max((m for m in figures if m != but), key=lambda m: SIGNS[metric] * figures[m])


def decide(evidence: Evidence) -> dict[str, Any]:
    """The verdict. `decision` is `switch` for a confirmed gain, `unknown` for none, or `keep`."""
    baseline, gains = evidence.baseline, evidence.gains
    verdict = dict.fromkeys(("leader", "rival", "recommended", "sureness", "gain", "low", "high"))
    verdict |= {"decision": "unknown", "judged_on": evidence.items, "more_items": None}
    if not gains:
        missing = "any other method" if baseline in evidence.figures else _called(baseline)
        return verdict | {
            "sentence": f"No verdict: the runs of {missing} did not finish.",
            "reason": "Fix what the failed runs report, then run the same command again.",
        }
    rival, recommended, sureness = _weigh(evidence)
    own = gains.get(recommended, Gain(0.0, 0.0, 0.0))
    more = _more_items(evidence, gains[rival]) if sureness in (LIKELY, TOO_LITTLE) else None
    return verdict | {
        "decision": "switch" if sureness == CONFIRMED and recommended != baseline else "keep",
        "leader": best_of(evidence.validation or evidence.figures, evidence.metric),
        "rival": rival,
        "recommended": recommended,
        "sureness": sureness,
        **{"gain": own.value, "low": own.low, "high": own.high, "more_items": more},
        "sentence": _sentence(evidence, recommended, sureness),
        "reason": f"The strongest other method is {rival}. " * (recommended == baseline)
        + _reason(evidence, rival, more),
    }


def headline(verdicts: dict[str, dict[str, Any]]) -> str:
    """One sentence for all of a study's data sets."""
    if len(verdicts) == 1:
        return next(iter(verdicts.values()))["sentence"]
    advice: dict[tuple[str, str], list[str]] = {}
    for data, verdict in verdicts.items():
        method, sureness = verdict["recommended"], verdict["sureness"]
        action = (f"use {_called(method)}", f" ({sureness})") if method else ("no verdict", "")
        advice.setdefault(action, []).append(data)
    text = "; ".join(f"{do} on {' and '.join(on)}{sure}" for (do, sure), on in advice.items())
    preview = any(verdict.get("preview") for verdict in verdicts.values())
    return "Preview only. " * preview + f"{text[0].upper()}{text[1:]}."


def _weigh(evidence: Evidence) -> tuple[str, str, str]:
    """The baseline's strongest rival, the method to use, and how sure that is."""
    baseline, gains, val = evidence.baseline, evidence.gains, evidence.validation
    rival = best_of(val or evidence.figures, evidence.metric, but=baseline)
    confirmed = [method for method, gain in gains.items() if (gain.low or 0) > 0]
    if confirmed:
        # Any method but the rival has had to clear a wider interval, which allows for picking it.
        rival = rival if rival in confirmed else max(confirmed, key=lambda m: gains[m].value)
        return rival, rival, CONFIRMED
    highest = max(float("inf") if gain.high is None else gain.high for gain in gains.values())
    if highest < MATTERS[evidence.metric]:
        return rival, baseline, CONFIRMED if highest < 0 else NO_DIFFERENCE
    lead = gains[rival].value * evidence.n_items
    if val:  # every item that the models did not train on has a say
        lead += SIGNS[evidence.metric] * (val[rival] - val[baseline]) * evidence.n_validation
    if lead > 0:
        return rival, rival, LIKELY if _leans(gains[rival], +1) else TOO_LITTLE
    return rival, baseline, LIKELY if all(_leans(g, -1) for g in gains.values()) else TOO_LITTLE


def _leans(gain: Gain, side: int) -> bool:
    return gain.p is not None and gain.p <= _LIKELY_P and gain.value * side > 0


def _more_items(evidence: Evidence, gain: Gain) -> int | None:
    """How many more items would confirm the gain, or show that it is too small to matter."""
    if gain.high is None:
        return None
    room = max(gain.value, MATTERS[evidence.metric] - gain.value)
    more = evidence.n_items * (((gain.high - gain.value) / room) ** 2 - 1)
    return max(10, int(float(f"{more:.1g}"))) if more > 0 else None


def _sentence(evidence: Evidence, recommended: str, sureness: str) -> str:
    base, least = _called(evidence.baseline), f"{MATTERS[evidence.metric]} {NAMES[evidence.metric]}"
    if recommended == evidence.baseline:
        return {
            CONFIRMED: f"Keep {base}: it beats every other method by more than luck can explain.",
            LIKELY: f"Keep {base}: it is likely the best, though luck could explain its lead.",
            NO_DIFFERENCE: f"Keep {base}: no other method is better by as much as {least}.",
            TOO_LITTLE: f"Use {base} for now: it is ahead, but there is too little data to tell.",
        }[sureness]
    return {
        CONFIRMED: f"Switch to {recommended}: it beats {base} by more than luck can explain.",
        LIKELY: f"Use {recommended}: it likely beats {base}, though luck could explain its lead.",
        TOO_LITTLE: f"Use {recommended}: it is the best bet, but there is too little data to tell "
        f"whether it beats {base}.",
    }[sureness]


def _reason(evidence: Evidence, rival: str, more: int | None) -> str:
    gain, name, base = evidence.gains[rival], NAMES[evidence.metric], _called(evidence.baseline)
    figures, val = evidence.figures, evidence.validation
    items = f"{'all' if evidence.items == 'labelled' else 'the'} {evidence.n_items:,}"
    parts = [
        f"On {items} {evidence.items} items, {rival} has a {name} of {figures[rival]:.3f}, and "
        f"{base} has {figures[evidence.baseline]:.3f}."
    ]
    if gain.low is None:
        parts.append(
            "One seed cannot tell a gain from luck. Run two or more seeds to find out."
            if evidence.one_seed
            else "Too few of these items are in the rarer class (usually the abusive one) to say "
            "how much of the difference is luck."
        )
    else:
        parts.append(
            f"That is a gain of {gain.value:+z.3f}, and allowing for luck it lies between "
            f"{gain.low:+.3f} and {gain.high:+.3f}."
        )
    if (
        gain.low is not None
        and gain.high is not None
        and 0 < gain.low <= gain.high < MATTERS[evidence.metric]
    ):
        parts.append("The gain is real, but too small to matter much.")
    if val:
        parts.append(
            f"On the validation items they have {val[rival]:.3f} and {val[evidence.baseline]:.3f}."
        )
    if more:
        parts.append(
            f"If the gain stays this size, about {more:,} more {evidence.items} items would "
            "settle the question."
        )
        if (gain.training_share or 0) > 0.5:
            parts.append(
                "Much of the uncertainty comes from training, which differs from run to run, so "
                "more --seeds would help as well."
            )
        elif val:
            parts.append("--folds 3 would test every item that you already have.")
    return " ".join(parts)


def _called(method: str) -> str:
    return "majority vote" if method == "majority" else method
