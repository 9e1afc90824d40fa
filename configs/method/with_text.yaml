# Targets from a label model that also reads the training texts. It has its own frozen encoder,
# which reads English; --data.aggregator.encoder names another.
model:
  class_path: marginal_abuse.models.Baseline
data:
  aggregator:
    class_path: marginal_abuse.labelling.WithText
  soft: true
