# One sigmoid for each rater.
model:
  class_path: marginal_abuse.models.MultiLabel
