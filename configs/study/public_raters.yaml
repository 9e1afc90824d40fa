# The number of raters on MD-Agreement, with an encoder that is small enough for a CPU.
extends: raters
data: md_agreement
settings:
  model.encoder: google/bert_uncased_L-2_H-128_A-2
