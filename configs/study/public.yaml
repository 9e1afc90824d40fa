# The paper's question on three public data sets, with MiniLM.
data: [md_agreement, convabuse, hs_brexit]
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
seeds: 3
settings:
  model.encoder: sentence-transformers/all-MiniLM-L6-v2
