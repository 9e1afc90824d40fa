# SHIM
# ruff: noqa
from marginal_abuse.data.suggested_rows import TEST as TEST  # SHIM
from marginal_abuse.data.suggested_rows import NEW as NEW  # SHIM
from marginal_abuse.data.suggested_rows import AGAIN as AGAIN  # SHIM
from marginal_abuse.data.suggested_rows import BOOKKEEPING as BOOKKEEPING  # SHIM
