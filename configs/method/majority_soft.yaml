# The share of positive votes as the target, with KL.
model:
  class_path: marginal_abuse.models.Baseline
data:
  aggregator:
    class_path: marginal_abuse.aggregation.MajorityVote
  soft: true
