# Toxic Spans: 16,100 comments labelled by crowd workers (Pavlopoulos et al., SemEval 2021). CC0.
# Its `not toxic` flag comes from a span-marking task, so it only stands in for a label.
data:
  source:
    path: toxic_spans
