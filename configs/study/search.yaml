# The paper's Tables 1 and 4 in full: each method's settings are searched on validation, and the
# winner is trained on three fresh seeds.
extends: methods
trials: 12
# Any study with `trials` and no `space` searches this one.
space:
  model.learning_rate: {low: 1.0e-5, high: 3.0e-4, log: true}
  trainer.max_epochs: {low: 1, high: 4}
  data.batch_size: [16, 32, 64]
  data.soft: [false, true]
