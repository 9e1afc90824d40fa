# The paper's Tables 1 and 4 without the search: its six methods.
methods: [majority, snorkel, flyingsquid, dawid_skene, multi_label, multi_task]
