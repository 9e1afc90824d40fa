"""Labels that are known to be right."""

import logging
import os
from collections.abc import Mapping

import numpy as np
import polars as pl
from numpy.typing import NDArray

from marginal_abuse.data.annotations import Annotations


def gold_classes(annotations, gold):
    return np.full(annotations.n_items, -1)


def item_keys(annotations):
    return annotations.items["item"]
