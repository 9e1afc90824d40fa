"""What is done with a text, such as `remove` or `review`, given its decisions' probabilities.

An entry of an actions file is a dict with a `name`, perhaps a `decision`, and the `precision` or
`recall` that it promises. It becomes one `Action` for each decision that it covers. Once chosen,
an action's `threshold` is the least probability at which it applies, or None if the data supports
none. A model's actions are a list, in which the first that applies wins.
"""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from marginal_abuse.errors import UserError, listed
from marginal_abuse.tasks.kinds import SOUNDS_HARMLESS, Floats, Task, decisions_of

ALLOW = "allow"  # for a text to which no action applies
Action = dict[str, Any]


def actions_for(entries: list[Action], tasks: Mapping[str, Task]) -> list[Action]:
    """Return the entries in order, each once for every `decision` that it covers, with a `title`.

    An entry covers the decision that it names, or all those of the question that it names, or with
    no name, all. But a class that is presumed harmless by its name, such as `normal`, is covered
    only if it is named. So is a question with no harmless class, such as a topic: it would give
    every text an action. So the result may be empty. `tasks` has each question's kind. An unknown
    decision raises a `UserError`.
    """
    sides = decisions_of(tasks)
    of_abuse = tasks.keys() - _without_harmless(tasks)
    actions = []
    for entry in entries:
        wanted = entry.get("decision", "")
        questions = {wanted} if wanted else of_abuse
        covered = [
            entry | {"decision": name, "title": f"{entry['name']}{name and ' on '}{name}"}
            for name, (question, side) in sides.items()
            if wanted == name
            or (
                question in questions
                and not (
                    side.title == tasks[question].presumed
                    and re.fullmatch(SOUNDS_HARMLESS, side.title)
                )
            )
        ]
        if wanted and not covered:
            known = "only one, so leave `decision` out" if "" in sides else listed(sides, 50)
            raise UserError(
                f"The action {entry}: There is no decision {wanted!r}. The model has {known}."
            )
        actions += covered
    return actions


def _without_harmless(tasks: Mapping[str, Task]) -> list[str]:
    """Return the questions with classes of which none was named harmless, or sounds so."""
    presumed = {name: task.presumed for name, task in tasks.items()}
    return [name for name, it in presumed.items() if it and not re.fullmatch(SOUNDS_HARMLESS, it)]


def unclear_classes(entries: list[Action], tasks: Mapping[str, Task]) -> list[str]:
    """Return a warning if it is a guess which classes the entries mean, or else nothing."""
    names = _without_harmless(tasks)
    if not names or all("decision" in entry for entry in entries):
        return []
    return [
        f"No class of {listed(filter(None, names)) or 'the question'} is known to be harmless, so "
        "it is unclear which need an action, and none gets one unless it is named. Name the "
        "harmless class with --harmless, or give --actions in which each entry names its "
        "`decision`."
    ]


def can_flag(threshold: float | None) -> bool:
    """Return whether there is a threshold, and it is not that of an unfit decision or action."""
    return threshold not in (None, np.inf)


def first_action(actions: list[Action], probabilities: Mapping[str, Floats]) -> np.ndarray:
    """Return, for each text, the name of the first action that applies to it, or `ALLOW`.

    `probabilities` has the texts' calibrated scores, by each decision's name.
    """
    applies = [
        probabilities[action["decision"]]
        >= (np.inf if action["threshold"] is None else action["threshold"])
        for action in actions
    ]
    return np.select(applies, [action["name"] for action in actions], ALLOW)


def never_applying(actions: list[Action]) -> list[str]:
    """Return a warning that names the actions with no threshold, or nothing if all have one."""
    if lacking := [action["title"] for action in actions if action["threshold"] is None]:
        return [
            f"These actions never apply, as the data supports no threshold: {listed(lacking, 30)}. "
            f"Their texts get a later action, or {ALLOW!r}."
        ]
    return []
