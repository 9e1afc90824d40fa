# Measuring Hate Speech. `hatespeech` is read as 0 no, 1 unclear (no vote) and 2 yes.
# Tested on a generated file of the same shape only. Download the set, and set `path` to it.
data:
  source:
    path: measuring-hate-speech.parquet
    item: comment_id
    rater: annotator_id
    text: text
    label: hatespeech
    positive: ["2"]
    negative: ["0"]
    skip: ["1"]
