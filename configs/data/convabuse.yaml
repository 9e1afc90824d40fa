# ConvAbuse: 4,050 chatbot turns, labelled by eight gender-studies experts
# (Cercas Curry et al., EMNLP 2021). CC BY 4.0. A rating below 0 is abusive.
data:
  source:
    path: convabuse
