# The number of raters on MD-Agreement, sized for a CPU.
extends: raters
data: md_agreement
folds: 0
seeds: 3
methods: [majority, dawid_skene, multi_label]
settings:
  model.encoder: google/bert_uncased_L-2_H-128_A-2
  data.sentences: false  # each text is read whole, as in the paper
  trainer.max_epochs: 1
axes:
  data.top_raters: [null, 200, 100, 50]
