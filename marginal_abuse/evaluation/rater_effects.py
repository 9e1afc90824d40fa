"""Tell raters' habits from the items that they happened to get, by least squares.

The model is value = item's effect + rater's effect + noise, with one value a vote.
"""

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array, diags_array
from scipy.sparse.linalg import LinearOperator, cg

Floats = NDArray[np.float64]


class RaterEffects:
    """The design of who voted on what. `ridge` is a number of imagined votes at 0 for each rater.

    Attributes:
        information: For each rater, how many votes' worth of comparisons with others they have.
    """

    def __init__(
        self, items: NDArray[np.integer], raters: NDArray[np.integer], n_raters: int, ridge: float
    ) -> None:
        self._items, self._raters, self._sizes = items, raters, np.bincount(items).clip(1)
        voted = csr_array((np.ones(len(items)), (items, raters)), (len(self._sizes), n_raters))
        self.information = np.bincount(raters, 1 - 1 / self._sizes[items], n_raters)
        diagonal = voted.sum(axis=0) + ridge

        def normal_equations(effects: Floats) -> Floats:
            return diagonal * effects - voted.T @ (voted @ effects / self._sizes)

        self._system = LinearOperator((n_raters, n_raters), normal_equations, dtype=np.float64)
        self._scale, self._ridge = diags_array(1 / (self.information + ridge)), ridge

    def of(self, values: Floats) -> Floats:
        """Each rater's effect."""
        sums = np.bincount(self._raters, self._centred(values), len(self.information))
        return self._solve(sums.astype(np.float64))

    def noise(self, values: Floats) -> float:
        """The variance of the values within an item."""
        return float((self._centred(values) ** 2).sum() / max((self._sizes - 1).sum(), 1))

    def shared_variance(self, weights: Floats) -> float:
        """The variance of `weights @ effects` beyond that of independent raters, for a noise of 1.

        It is large where two sets of raters meet on few items, whose luck then moves a whole set.
        """
        alone = (weights**2 / (self.information + self._ridge)).sum()
        return max(float(weights @ self._solve(weights) - alone), 0.0)

    def _centred(self, values: Floats) -> Floats:
        return values - (np.bincount(self._items, values) / self._sizes)[self._items]

    def _solve(self, sums: Floats) -> Floats:
        return cg(self._system, sums, rtol=1e-9, M=self._scale)[0]
