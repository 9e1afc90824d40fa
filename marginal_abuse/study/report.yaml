# The fixed wording and data of report.py.

preview: >-
  This is a preview: the language model is left as it is (frozen), and only each method's last layer
  is trained. It misses gains that need full training, and its model is usually weaker. Leave out
  --frozen for the full answer.
folds_note: >-
  Each item was scored by the model of a fold that did not train on it. The figure in brackets is
  the standard deviation between those models.
seeds_note: >-
  Each row is a method's mean over its runs, with their standard deviation in brackets. A * marks a
  difference from the baseline that is larger than this spread explains (t-test, p < 0.05). It
  ignores the luck of the items, so the verdict does not use it.
gain_note: >-
  A gain says how much better a method is than the baseline, in the first row. A positive gain is
  always better, also in cross-entropy. If its 95% interval includes zero, the gain could be luck:
  of the items tested, of training, or of trying several methods.
settings_note: >-
  Each figure is a method's mean over its runs, with their standard deviation in brackets. Each
  row's verdict is reached on its own.
effects_note: >-
  p is the chance that luck alone would give a difference this large, so a p below 0.05 speaks for a
  real one. Both p and the interval allow for trying several methods and values.

# The advice, by whether the baseline or its rival is recommended, and by the verdict's sureness.
for_baseline:
  confirmed: 'Keep {baseline}: it beats every other method by more than luck can explain.'
  likely: 'Keep {baseline}: it is likely the best, though luck could explain its lead.'
  no difference that matters: 'Keep {baseline}: no other method is better by as much as {least}.'
  too little data to tell: 'Use {baseline} for now: it is ahead, but there is too little data
    to tell.'
for_rival:
  confirmed: 'Switch to {rival}: it beats {baseline} by more than luck can explain.'
  likely: 'Use {rival}: it likely beats {baseline}, though luck could explain its lead.'
  too little data to tell: 'Use {rival}: it is the best bet, but there is too little data to
    tell whether it beats {baseline}.'

# The libraries whose versions summary.json records.
libraries: [torch, lightning, transformers, crowd-kit, optuna, numpy, scipy]
