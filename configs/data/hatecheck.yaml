# HateCheck: 3,728 test cases, each labelled by five of ten trained annotators
# (Röttger et al., ACL 2021). CC BY 4.0. It is made for testing models, not for training them.
data:
  source:
    path: hatecheck
