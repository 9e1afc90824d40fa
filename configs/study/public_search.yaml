# A small search on MD-Agreement, with an encoder that is small enough for a CPU.
extends: search
data: md_agreement
settings:
  model.encoder: google/bert_uncased_L-2_H-128_A-2
trials: 6
space:
  model.learning_rate: {low: 5.0e-5, high: 1.0e-3, log: true}
  trainer.max_epochs: {low: 1, high: 4}
  data.batch_size: [16, 32, 64]
  data.soft: [false, true]
