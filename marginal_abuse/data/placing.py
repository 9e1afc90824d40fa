# SHIM
# ruff: noqa
from marginal_abuse.data.suggested_rows import was_suggested as marked  # SHIM
from marginal_abuse.data.suggested_rows import place_suggested as placed  # SHIM
from marginal_abuse.data.suggested_rows import apply_holdout_rules as settled  # SHIM
from marginal_abuse.data.suggested_rows import first_votes as first_votes  # SHIM
