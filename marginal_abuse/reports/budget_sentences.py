"""The answers of `budget` in words: for each, a `sentence` that answers and a `reason`."""

from typing import Any

Json = dict[str, Any]

WAYS = {
    "items": "new items, labelled as now",
    "items_with_one_vote": "new items with one vote each",
    "votes": "more votes on the same items",
}
_NO_MODEL = (
    "The quick model does no better than guessing on these labels. Check the text column, and "
    "that --encoder reads their language. If both are right, label more items."
)
_NO_VOTES = (
    "Too few items have a second vote. Have a second rater label a random fifth of them or more, "
    "and ask again."
)


def with_sentences(summary: Json) -> Json:
    said = {"training": _training, "testing": _testing, "doubling": _doubling}
    return summary | {
        part: dict(zip(("sentence", "reason"), say(summary), strict=True)) | summary[part]
        for part, say in said.items()
    }


def votes(number: float) -> str:
    """`1 vote` or `3.2 votes`."""
    shown = f"{round(number, 1):,g}"
    return f"{shown} vote{'s' * (shown != '1')}"


def counts_votes(summary: Json) -> bool:
    """Whether a cost is simply a number of votes."""
    return (summary["vote_cost"], summary["item_cost"]) == (1, 0)


def cost(summary: Json, amount: float) -> str:
    shown = f"{amount:,.0f}" if amount >= 100 else f"{amount:.3g}"
    return f"{shown} votes" if counts_votes(summary) else f"a cost of {shown}"


def _bought(plan: Json) -> str:
    return f"{plan['n_items']:,} items with {votes(plan['votes_per_item'])} each"


def _sentence(purpose: str, part: Json) -> str:
    if part["decision"] == "votes":
        each = votes(part["plans"][part["rival"]]["votes_per_item"])
        return f"For {purpose}, pay for more votes: {each} an item beat one, at equal cost."
    return {
        "items": f"For {purpose}, pay for more items, with one vote each.",
        "unclear": f"For {purpose}, neither more items nor more votes is clearly better.",
        "unknown": f"For {purpose}, these labels cannot tell whether items or votes are better.",
    }[part["decision"]]


def _unknown(summary: Json, otherwise: str) -> str:
    if not summary["learns"]:
        return _NO_MODEL
    return _NO_VOTES if len(summary["testing"]["plans"]) == 1 else otherwise


def _training(summary: Json) -> tuple[str, str]:
    part = summary["training"]
    if part["decision"] == "unknown":
        reason = _unknown(summary, "There are too few items to train on a part of them.")
    else:
        first, rival = part["plans"][0], part["plans"][part["rival"]]
        reason = (
            f"At equal cost, {_bought(first)} gave a PR AUC of "
            f"{first['pr_auc']:.3f}, and {_bought(rival)} gave {rival['pr_auc']:.3f}. The "
            f"difference {'could be' if part['decision'] == 'unclear' else 'is more than'} luck."
        )
    return _sentence("training", part), reason


def _testing(summary: Json) -> tuple[str, str]:
    part = summary["testing"]
    if part["decision"] == "unknown":
        reason = _unknown(
            summary,
            "Test sets are compared by how well they tell a good model from a weak one, and the "
            "models trained here are too much alike for that.",
        )
    else:
        first, rival = part["plans"][0], part["plans"][part["rival"]]
        doubt = ", which could be luck" * (part["decision"] == "unclear")
        reason = (
            f"To tell two models apart equally surely, a test set with "
            f"{votes(rival['votes_per_item'])} an item costs {rival['cost_ratio']:.2g} times as "
            f"much as one with single votes{doubt}. "
            f"Compare only scores from the same kind of test set: one model scores "
            f"{first['pr_auc']:.3f} against single votes and {rival['pr_auc']:.3f} against the "
            f"majority of {votes(rival['votes_per_item'])}."
        )
    return _sentence("testing", part), reason


def _doubling(summary: Json) -> tuple[str, str]:
    if not (ways := summary["doubling"]["ways"]):
        reason = "The learning curves are too short to extend." if summary["learns"] else _NO_MODEL
        return "What doubling the budget would bring cannot be estimated.", reason
    best, *others = sorted(ways, key=lambda name: -ways[name]["gain"])
    gain = ways[best]
    rest = "".join(f" On {WAYS[name]}, about {ways[name]['gain']:.3f}." for name in others)
    return (
        f"Doubling the budget may add about {gain['gain']:.3f} of PR AUC ({gain['low']:.3f} to "
        f"{gain['high']:.3f}). This is an extrapolation.",
        f"That is for spending as much again on {WAYS[best]}.{rest}",
    )
