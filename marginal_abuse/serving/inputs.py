# SHIM
from marginal_abuse.serving.scorer import as_contexts, as_texts  # SHIM  # noqa: F401
