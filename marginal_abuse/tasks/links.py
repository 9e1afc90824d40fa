"""Link functions, in float64. SciPy has them too, but a bundle is scored without importing it."""

import numpy as np
from numpy.typing import NDArray


def sigmoid(logits: NDArray[np.floating]) -> NDArray[np.float64]:
    with np.errstate(over="ignore"):  # infinity gives 0, which is right
        return 1 / (1 + np.exp(np.negative(logits, dtype=np.float64)))
