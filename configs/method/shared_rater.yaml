# One shared score, with a shrunken scale and shift for each rater.
model:
  class_path: marginal_abuse.models.SharedRater
