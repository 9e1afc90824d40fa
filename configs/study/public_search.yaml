# A small search on MD-Agreement, sized for a CPU.
extends: search
data: md_agreement
folds: 0
seeds: 3
methods: [majority, multi_label, multi_task]
settings:
  model.encoder: google/bert_uncased_L-2_H-128_A-2
  data.sentences: false  # each text is read whole, as in the paper
trials: 4
space:
  model.learning_rate: {low: 1.0e-4, high: 1.5e-3, log: true}
  trainer.max_epochs: {low: 1, high: 2}
  data.batch_size: [16, 32, 64]
  data.soft: [false, true]
