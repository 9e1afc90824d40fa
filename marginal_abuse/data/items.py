# SHIM
# ruff: noqa
from marginal_abuse.data.columns import context_columns as context_columns  # SHIM
