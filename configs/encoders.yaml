# The encoders for English texts, and for other languages. A mixture can take either.
# `auto-small` and `auto-base` are the commands' defaults. `cpu` and `gpu` are the short lists that
# `build` screens without and with a GPU, cheapest first.
english:
  auto-small: sentence-transformers/all-MiniLM-L6-v2
  auto-base: FacebookAI/roberta-base
  cpu:
    - sentence-transformers/all-MiniLM-L6-v2
    - unitary/toxic-bert  # pretrained on toxicity
  gpu:
    - sentence-transformers/all-MiniLM-L6-v2
    - unitary/toxic-bert
    - FacebookAI/roberta-large
multilingual:
  auto-small: sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2
  auto-base: FacebookAI/xlm-roberta-base
  cpu:
    - sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2
  gpu:
    - sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2
    - FacebookAI/xlm-roberta-large
