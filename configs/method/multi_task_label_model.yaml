# A label model on the heads' decisions. --model.first_step CKPT reuses a trained multi_task model.
model:
  class_path: marginal_abuse.models.LabelModelPooling
  init_args:
    heads: multi_task
    aggregator:
      class_path: marginal_abuse.aggregation.DawidSkene
