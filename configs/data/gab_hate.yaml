# The Gab Hate Corpus.
# Tested on a generated file of the same shape only. Download the set, and set `path` to it.
data:
  source:
    path: GabHateCorpus_annotations.tsv
    item: ID
    rater: Annotator
    text: Text
    label: Hate
