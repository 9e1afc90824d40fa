# Heads and a dense layer trained together. The paper tries beta = 0.1, 0.3, 1 and 3.
model:
  class_path: marginal_abuse.models.DoubleLoss
  init_args:
    heads: multi_task
    beta: 1.0
