# Hard or soft targets on MD-Agreement, sized for a CPU.
extends: soft_labels
data: md_agreement
folds: 0
seeds: 3
settings:
  model.encoder: google/bert_uncased_L-2_H-128_A-2
  data.sentences: false  # each text is read whole, as in the paper
  trainer.max_epochs: 1
