# The training fraction on MD-Agreement, sized for a CPU.
extends: scarce
data: md_agreement
folds: 0
seeds: 3
methods: [majority, majority_soft, multi_label, shared_rater]
settings:
  model.encoder: google/bert_uncased_L-2_H-128_A-2
  trainer.max_epochs: 1
axes:
  data.train_fraction: [1.0, 0.3, 0.1]
