# The same methods on the two small public data sets.
extends: public
data: [convabuse, hs_brexit]
settings:
  trainer.max_epochs: 2
