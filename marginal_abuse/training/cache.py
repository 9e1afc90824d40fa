"""An aggregator's labels, computed once and shared by all ranks and later runs."""

import inspect
import logging
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from marginal_abuse.aggregation import Aggregator, aggregate
from marginal_abuse.caching import Arrays, cached_arrays
from marginal_abuse.data import Annotations
from marginal_abuse.files import sha256
from marginal_abuse.models.checkpoint import plain_values

logger = logging.getLogger(__name__)


def cached_probabilities(aggregator: Aggregator, annotations: Annotations) -> NDArray[np.float64]:
    """The aggregator's class probabilities. What it said is repeated when the cache answers."""

    def compute() -> Arrays:
        result = aggregate(aggregator, annotations)
        alarms = np.array([alarm.message for alarm in result.alarms], dtype=str)
        remarks = np.array(result.remarks, dtype=str)
        return {"probabilities": result.probabilities, "alarms": alarms, "remarks": remarks}

    settings = plain_values(aggregator)
    key = [annotations.fingerprint, settings, _dependencies(aggregator, settings)]
    arrays, reused = cached_arrays("labels", ["probabilities", "alarms", "remarks"], key, compute)
    if reused:
        logger.info("Reusing cached labels.")
        for name, level in (("remarks", logging.INFO), ("alarms", logging.WARNING)):
            for message in arrays[name]:
                logger.log(level, "%s", message)
    return arrays["probabilities"]


def _dependencies(aggregator: Aggregator, settings: dict[str, Any]) -> list[str]:
    """Hashes of the aggregator's code and of the files it names, so that an edit takes effect."""
    paths = sorted(Path(inspect.getfile(Aggregator)).parent.glob("*.py"))
    with suppress(TypeError, OSError):  # a class defined in a notebook has no file
        paths.append(Path(inspect.getfile(type(aggregator))))
    paths += [Path(value) for value in settings["init_args"].values() if isinstance(value, str)]
    return [sha256(path) for path in paths if path.is_file()]
