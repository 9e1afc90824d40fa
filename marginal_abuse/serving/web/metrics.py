"""What the server counts, for Prometheus."""

from collections import Counter as Tally
from collections.abc import Sequence
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Info, ProcessCollector

from marginal_abuse import __version__
from marginal_abuse.serving.scorer import Scorer
from marginal_abuse.serving.web.batcher import Result
from marginal_abuse.tasks import dotted

_PROBABILITIES = [step / 20 for step in range(1, 21)]
_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)
_BATCH_SIZES = (1, 2, 4, 8, 16, 32, 64, 128)


class Metrics:
    """One server's metrics, in a registry of their own. No label's value comes from a request."""

    def __init__(self, scorer: Scorer) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        Info("marginal_abuse", "The release and the backend.", registry=self.registry).info(
            {"version": __version__, "backend": scorer.backend}
        )
        own: dict[str, Any] = {"namespace": "marginal_abuse", "registry": self.registry}
        each = {**own, "labelnames": ["decision"]}
        self.requests = Counter("requests", "Requests answered.", ["route", "status"], **own)
        self.seconds = Histogram(
            "request_seconds", "The time to answer.", ["route"], buckets=_SECONDS, **own
        )
        self.queued = Gauge("queued_texts", "Texts that wait for the model.", **own)
        self._texts = Counter("texts", "Texts scored.", **own)
        self._batches = Histogram(
            "batch_texts", "Texts scored together.", buckets=_BATCH_SIZES, **own
        )
        self._probability = Histogram(
            "probability", "The texts' calibrated scores.", buckets=_PROBABILITIES, **each
        )
        self._flagged = Counter("flagged", "Texts flagged.", **each)
        self._share = Gauge("flagged_share", "The share of texts flagged since the start.", **each)
        thresholds = Gauge("threshold", "The least probability that is flagged.", **each)
        for name, threshold in scorer.thresholds.items():
            if threshold is not None:
                thresholds.labels(name).set(threshold)
                self._flagged.labels(name)  # from zero, so that a rate counts the first flag
        self._decisions, self._n_texts = list(scorer.thresholds), 0
        self._n_flagged: Tally[str] = Tally()

    def count(self, results: Sequence[Result]) -> None:
        """Add one batch."""
        self._n_texts += len(results)
        self._texts.inc(len(results))
        self._batches.observe(len(results))
        for name in self._decisions:
            histogram = self._probability.labels(name)
            for result in results:
                histogram.observe(result[dotted(name, "probability")])
            flags = [result[dotted(name, "flagged")] for result in results]
            if None not in flags:
                self._n_flagged[name] += sum(flags)
                self._flagged.labels(name).inc(sum(flags))
                self._share.labels(name).set(self._n_flagged[name] / self._n_texts)
