# EDOS (Explainable Detection of Online Sexism), with its own splits.
# Tested on a generated file of the same shape only. Download the set, and set `path` to it.
data:
  source:
    path: edos_labelled_individual_annotations.csv
    item: rewire_id
    rater: annotator
    text: text
    label: label_sexist
    positive: [sexist]
    negative: [not sexist]
    split: split
