# One two-way softmax for each rater.
model:
  class_path: marginal_abuse.models.MultiTask
