# What `compare PATH` runs: the baseline against two methods of each family, and soft targets.
# The encoder is small enough for a CPU. With a GPU, add --encoder auto-base.
methods: [majority, majority_soft, dawid_skene, bayesian, multi_label, shared_rater]
settings:
  model.encoder: auto-small
