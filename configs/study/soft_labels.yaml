# The paper's Table 2: hard or soft targets.
methods: [majority, snorkel, flyingsquid, dawid_skene]
axes:
  data.soft: [false, true]
