# HateXplain. Hate speech and offensive posts both count as positive.
# Tested on a generated file of the same shape only. Download the set, and set `path` to it.
data:
  source:
    path: dataset.json
    rater: annotator_id
    text: post_tokens
    label: label
    positive: [hatespeech, offensive]
    negative: [normal]
