# A first look, on simulated data with a tiny untrained encoder. It needs no download.
data: simulated
methods: [majority, majority_soft, dawid_skene, shared_rater]
folds: 0
seeds: 2
settings:
  model.encoder: scratch
  trainer.max_epochs: 5
