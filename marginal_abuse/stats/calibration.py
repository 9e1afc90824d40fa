"""Turn scores into the probability that the raters' majority calls an item positive."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from marginal_abuse.errors import UserError
from marginal_abuse.migrations import upgraded, version_of
from marginal_abuse.tasks.kinds import Floats, sigmoid

_LEAST_MARGIN = 1e-12
_LEAST_SLOPE = 1e-3  # a model that ranks backwards is flattened, never turned round


@dataclass(frozen=True)
class Calibrator:
    """Platt scaling: sigmoid(slope · log((score + margin) / (1 − score + margin)) + intercept).

    The slope is positive, so the order of the items, and every AUC, stays as it was. Two
    parameters can be fitted on a hundred items, where isotonic regression would overfit and tie.
    The probability assumes the share of positives that it was fitted on. The defaults leave scores
    as they are.
    """

    slope: float = 1.0
    intercept: float = 0.0
    margin: float = _LEAST_MARGIN

    def __call__(self, scores: ArrayLike) -> Floats:
        return sigmoid(self.slope * _logits(scores, self.margin) + self.intercept)

    @classmethod
    def fit(cls, labels: np.ndarray, scores: Floats) -> "Calibrator":
        """Return the calibrator of the highest likelihood, or the default if there is one class.

        `labels` has a 0 or 1 for each item, and `scores` its uncalibrated probability.
        """
        from scipy.optimize import minimize  # scoring has no need of SciPy

        n_positive = int(labels.sum())
        n_negative = len(labels) - n_positive
        if not n_positive or not n_negative:
            return cls()
        order = np.lexsort((labels, scores))  # so that row order cannot reach the last digit
        labels = labels[order]
        scores = scores[order]
        # Platt's smoothed targets keep the fit finite when the classes are separable.
        targets = np.where(labels == 1, (n_positive + 1) / (n_positive + 2), 1 / (n_negative + 2))
        margin = _margin(scores)
        logits = _logits(scores, margin)
        centre = logits.mean()
        spread = logits.std() if np.ptp(logits) else 1.0
        x = (logits - centre) / spread

        def loss(line: Floats) -> tuple[float, list[float]]:
            """Return the mean log loss of a slope and an intercept, and its gradient."""
            z = line[0] * x + line[1]
            errors = sigmoid(z) - targets
            return np.mean(np.logaddexp(0, z) - targets * z), [np.mean(errors * x), errors.mean()]

        slope, intercept = minimize(
            loss,
            [1.0, np.log(n_positive / n_negative)],
            jac=True,
            method="L-BFGS-B",
            bounds=[(_LEAST_SLOPE, None), (None, None)],
            options={"ftol": 1e-14, "gtol": 1e-10},
        ).x
        return cls(float(slope / spread), float(intercept - slope * centre / spread), margin)

    def state(self) -> dict[str, Any]:
        """Return `format_version`, `slope`, `intercept` and `margin`, for `from_state` to read."""
        return version_of("calibrator") | vars(self)

    @classmethod
    def from_state(cls, state: Any) -> "Calibrator":
        """Return the stored calibrator. Values that `fit` cannot have given are refused."""
        try:
            state = upgraded("calibrator", state)
            line = [float(state[name]) for name in ("slope", "intercept", "margin")]
        except (KeyError, TypeError, ValueError) as error:
            raise UserError(f"The stored calibrator is damaged: {error!r}.") from error
        slope, _, margin = line
        if not np.isfinite(line).all() or min(slope, margin) <= 0:
            raise UserError(f"The stored calibrator is damaged: {state} is not increasing.")
        return cls(*line)


def _margin(scores: Floats) -> float:
    """Return the margin that puts scores of 0 and 1 half a step beyond the nearest other score.

    Pooling by vote gives such scores, and their logits would swamp the rest.
    """
    gaps = np.minimum(scores, 1 - scores)
    if gaps.all():
        return _LEAST_MARGIN
    return max(float(gaps[gaps > 0].min(initial=0.5)) / 2, _LEAST_MARGIN)


def _logits(scores: ArrayLike, margin: float) -> Floats:
    """Return the log odds, which the margin keeps finite."""
    p = np.asarray(scores, dtype=float)
    return np.log(p + margin) - np.log(1 - p + margin)
