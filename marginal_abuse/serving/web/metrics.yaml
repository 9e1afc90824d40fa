# What /metrics shows. Each entry holds a class of prometheus_client, and its arguments.

info:
  kind: Info
  name: marginal_abuse
  documentation: The model, the release and the backend.
reloads:
  kind: Counter
  name: marginal_abuse_reloads
  documentation: Attempts to load the model again, which were `ok` or `failed`.
  labelnames: [outcome]
requests:
  kind: Counter
  name: marginal_abuse_requests
  documentation: Requests answered.
  labelnames: [route, status]
seconds:
  kind: Histogram
  name: marginal_abuse_request_seconds
  documentation: The time to answer.
  labelnames: [route]
  buckets: [0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30]
queued:
  kind: Gauge
  name: marginal_abuse_queued_texts
  documentation: Texts that wait for the model.
texts:
  kind: Counter
  name: marginal_abuse_texts
  documentation: Texts scored.
batches:
  kind: Histogram
  name: marginal_abuse_batch_texts
  documentation: Texts scored together.
  buckets: [1, 2, 4, 8, 16, 32, 64, 128]
probability:
  kind: Histogram
  name: marginal_abuse_probability
  documentation: The texts' calibrated scores.
  labelnames: [decision]
  buckets: [0.05, 0.1, 0.15, 0.2, 0.25, 0.3, 0.35, 0.4, 0.45, 0.5,
            0.55, 0.6, 0.65, 0.7, 0.75, 0.8, 0.85, 0.9, 0.95, 1]
flagged:
  kind: Counter
  name: marginal_abuse_flagged
  documentation: Texts flagged.
  labelnames: [decision]
actions:
  kind: Counter
  name: marginal_abuse_actions
  documentation: Texts that got each action, or `allow`.
  labelnames: [action]
share:
  kind: Gauge
  name: marginal_abuse_flagged_share
  documentation: The share of texts flagged since the model was loaded.
  labelnames: [decision]
threshold:
  kind: Gauge
  name: marginal_abuse_threshold
  documentation: The least probability that is flagged.
  labelnames: [decision]
