# A dense layer on frozen heads. --model.first_step CKPT reuses a trained multi_label model.
model:
  class_path: marginal_abuse.models.TwoStep
  init_args:
    heads: multi_label
