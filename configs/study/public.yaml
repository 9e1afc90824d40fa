# The paper's question on MD-Agreement, with MiniLM. One epoch keeps it to hours on a CPU.
data: md_agreement
methods:
  - majority
  - majority_soft
  - snorkel
  - flyingsquid
  - dawid_skene
  - bayesian
  - multi_label
  - multi_task
  - shared_rater
folds: 0
seeds: 3
settings:
  model.encoder: sentence-transformers/all-MiniLM-L6-v2
  data.sentences: false  # each text is read whole, as in the paper
  trainer.max_epochs: 1
