# The paper's baseline: the majority vote, ties positive, with BCE.
model:
  class_path: marginal_abuse.models.Baseline
data:
  aggregator:
    class_path: marginal_abuse.aggregation.MajorityVote
  soft: false
