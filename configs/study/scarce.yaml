# What the paper leaves open: do raters' own labels help more when items or votes are few?
# Only the training split shrinks. null keeps every vote.
methods: [majority, majority_soft, dawid_skene, multi_label, shared_rater]
axes:
  data.train_fraction: [1.0, 0.3, 0.1]
  data.votes_per_item: [null, 3, 1]
