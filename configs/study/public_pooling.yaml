# The pooling schemes on MD-Agreement, sized for a CPU. The double loss has beta = 1.
extends: pooling
data: md_agreement
folds: 0
seeds: 3
methods:
  - majority
  - multi_label
  - multi_label_two_step
  - multi_label_double_loss
  - multi_label_label_model
  - multi_task
  - multi_task_two_step
  - multi_task_double_loss
  - multi_task_label_model
settings:
  model.encoder: google/bert_uncased_L-2_H-128_A-2
  data.sentences: false  # each text is read whole, as in the paper
  trainer.max_epochs: 1
