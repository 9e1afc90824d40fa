# The encoders that `build` screens, cheapest first. It keeps those that read the texts' languages.
shortlist:
  - {name: sentence-transformers/all-MiniLM-L6-v2, reads: english, needs_gpu: false}
  - {name: sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2, reads: many, needs_gpu: false}
  - {name: unitary/toxic-bert, reads: english, needs_gpu: false}  # pretrained on toxicity
  - {name: FacebookAI/roberta-large, reads: english, needs_gpu: true}
  - {name: FacebookAI/xlm-roberta-large, reads: many, needs_gpu: true}

# The other commands' defaults, which stand for one encoder on English texts and another on the rest.
auto:
  auto-small:
    english: sentence-transformers/all-MiniLM-L6-v2
    many: sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2
  auto-base:
    english: FacebookAI/roberta-base
    many: FacebookAI/xlm-roberta-base
