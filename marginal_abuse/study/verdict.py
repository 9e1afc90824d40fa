"""The recommendation: chosen on validation, and only confirmed or not on the test split."""

from typing import Any

from marginal_abuse.reports.study_tables import NAMES

Rows = dict[str, dict[str, Any]]


def decide(rows: Rows, baseline: str, metric: str) -> dict[str, Any]:
    """`decision` is `switch`, `keep`, or `unknown` if there is nothing to compare."""
    base, name = _called(baseline), NAMES[metric]
    if baseline not in rows or len(rows) < 2:
        missing = "any other method" if baseline in rows else base
        reason = "Mend what the failed runs report, then run the same command again."
        return _verdict("unknown", None, None, f"No verdict: no run of {missing} finished.", reason)
    val = {method: row["val"][metric]["mean"] for method, row in rows.items()}
    leader = max(val, key=lambda method: (val[method], method == baseline))
    if leader == baseline:
        second = max((method for method in val if method != baseline), key=val.__getitem__)
        sentence = f"Keep {base}: no other method did better on the validation items."
        reason = f"Its validation {name} is {val[leader]:.3f}; next is {second}, {val[second]:.3f}."
        return _verdict("keep", leader, baseline, sentence, reason)
    found = rows[leader]["versus_baseline"][metric]
    reason = (
        f"On the test items, {leader} has a {name} of {rows[leader]['test'][metric]['mean']:.3f} "
        f"and {base} {rows[baseline]['test'][metric]['mean']:.3f}."
    )
    if found["low"] is None:
        doubt = "one seed cannot tell a gain from luck"
        reason += " Run two or more seeds to find out."
    else:
        reason += (
            f" The difference is {found['value']:+.3f}, and allowing for luck it lies between "
            f"{found['low']:+.3f} and {found['high']:+.3f}."
        )
        if found["low"] > 0:
            sentence = f"Switch to {leader}: it beats {base} by more than luck can explain."
            return _verdict("switch", leader, leader, sentence, reason)
        doubt = "it did no better on the test items"
        if found["value"] > 0:
            doubt = "its gain on the test items could be luck"
            reason += " More seeds or more test items would narrow that range."
    sentence = f"Keep {base}: {leader} led on validation, but {doubt}."
    return _verdict("keep", leader, baseline, sentence, reason)


def headline(verdicts: dict[str, dict[str, Any]]) -> str:
    """One sentence for all of a study's data sets."""
    if len(verdicts) == 1:
        return next(iter(verdicts.values()))["sentence"]
    advice: dict[str, list[str]] = {}
    for data, verdict in verdicts.items():
        verb = {"switch": "switch to", "keep": "keep"}.get(verdict["decision"])
        action = f"{verb} {_called(verdict['recommended'])}" if verb else "no verdict"
        advice.setdefault(action, []).append(data)
    text = "; ".join(f"{action} on {' and '.join(names)}" for action, names in advice.items())
    return f"{text[0].upper()}{text[1:]}."


def _called(method: str) -> str:
    return "majority vote" if method == "majority" else method


def _verdict(
    decision: str, leader: str | None, recommended: str | None, sentence: str, reason: str
) -> dict[str, Any]:
    return {
        "decision": decision,
        "leader": leader,
        "recommended": recommended,
        "sentence": sentence,
        "reason": reason,
    }
