# What `compare PATH` runs: the baseline against two methods of each family, and soft targets.
# The encoder is small enough for a CPU. With a GPU, add --model.encoder FacebookAI/roberta-base.
methods: [majority, majority_soft, dawid_skene, bayesian, multi_label, shared_rater]
settings:
  model.encoder: sentence-transformers/all-MiniLM-L6-v2
