# The settings that Shin and Schoenauer Sebag (2022) state. Give it after a data config and a
# method config. They searched the learning rate, epochs and batch size, and report no values.
#
# The rater filter removes every rater of the public data sets: it is for data of the paper's size.
# The paper also splits by time (--data.source.time COLUMN), and gives Snorkel and FlyingSquid a
# prior of 0.1, its training positive rate (--data.aggregator.prior 0.1). The default prior is
# your own training rate.
model:
  init_args:
    encoder: google-bert/bert-base-uncased
    readout: first
data:
  min_rater_votes: 2000
