# Targets from a label model that also reads the training texts. It has its own frozen encoder,
# chosen for the texts' languages; --data.aggregator.encoder names another.
model:
  class_path: marginal_abuse.models.Baseline
data:
  aggregator:
    class_path: marginal_abuse.labelling.WithText
  soft: true
