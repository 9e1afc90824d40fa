# The training fraction on MD-Agreement, with an encoder that is small enough for a CPU.
extends: scarce
data: md_agreement
settings:
  model.encoder: google/bert_uncased_L-2_H-128_A-2
axes:
  data.train_fraction: [1.0, 0.3, 0.1]
