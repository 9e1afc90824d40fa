# SHIM
import polars as pl

from marginal_abuse.evaluation import breakdowns


def group_metrics(*args, **kwargs):  # SHIM
    return pl.DataFrame(breakdowns.group_metrics(*args, **kwargs)).cast({pl.Null: pl.Float64})
