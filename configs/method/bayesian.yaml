# The Bayesian label model's probabilities as targets. --data.soft false gives its labels.
model:
  class_path: marginal_abuse.models.Baseline
data:
  aggregator:
    class_path: marginal_abuse.aggregation.Bayesian
  soft: true
