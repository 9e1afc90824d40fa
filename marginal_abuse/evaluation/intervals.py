# SHIM
from marginal_abuse.evaluation.metrics import metrics_with_intervals  # noqa  # SHIM
from marginal_abuse.stats import bootstrap
from marginal_abuse.stats.bootstrap import FIGURES, LEAST_UNITS, Estimate, Gap  # noqa  # SHIM


class Resampler:  # SHIM: use stats.bootstrap.Resampler.binary and Predictions.resampler
    def __new__(cls, *args, **kwargs):
        return bootstrap.Resampler.binary(*args, **kwargs)

    @staticmethod
    def of(truth, n_resamples=1000, gold=False):
        return truth.resampler(n_resamples, gold)
