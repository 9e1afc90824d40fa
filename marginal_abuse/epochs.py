"""How long to train when the user does not say. docs/results.md has the runs behind the rule."""

import math

USUAL_EPOCHS = 2
_ENOUGH_STEPS = 150
_MOST_EPOCHS = 10  # beyond this, a model only learns a handful of items by heart


def enough_epochs(n_items: int, step_size: int, least: int = USUAL_EPOCHS) -> int:
    """Two passes over a small data set are too few steps for an encoder to learn, so it gets more.

    `step_size` is the number of items in one optimiser step, over all devices.
    """
    steps = max(math.ceil(n_items / step_size), 1)
    return max(least, min(math.ceil(_ENOUGH_STEPS / steps), _MOST_EPOCHS))
