# SHIM
# ruff: noqa
from marginal_abuse.data.annotations import Questions as Questions  # SHIM
from marginal_abuse.data.annotations import Labels as Labels  # SHIM
