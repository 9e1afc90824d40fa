# SHIM
from marginal_abuse.training.distillation import Teacher, read_unlabelled  # noqa: F401  # SHIM
