"""Read votes from label files, split them, and simulate them.

A `Source` says where the labels are. `loading` takes it through `readers` (files to rows) and
`votes` (each question's rows to `Annotations`). `splits` then divides the items, and `history`
records which of them a model has seen.
"""

from marginal_abuse.data.annotations import Annotations, Questions
from marginal_abuse.data.loading import load, load_questions, load_texts, storable, stream_texts
from marginal_abuse.data.selection import filter_raters, subsample
from marginal_abuse.data.simulation import Simulation, simulate
from marginal_abuse.data.source import Source
from marginal_abuse.data.splits import assign_splits

__all__ = [
    "Annotations",
    "Questions",
    "Simulation",
    "Source",
    "assign_splits",
    "filter_raters",
    "load",
    "load_questions",
    "load_texts",
    "simulate",
    "storable",
    "stream_texts",
    "subsample",
]
