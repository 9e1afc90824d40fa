# MD-Agreement: 10,753 tweets, each labelled by five crowd workers (Leonardelli et al., EMNLP 2021).
# For non-commercial research only.
data:
  source:
    path: md_agreement
