"""Labels that are known to be right."""

import numpy as np


def gold_classes(annotations, gold):
    return np.full(annotations.n_items, -1)


def item_keys(annotations):
    return annotations.items["item"]
