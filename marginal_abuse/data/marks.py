# SHIM
# ruff: noqa
from marginal_abuse.data.suggested_rows import KINDS as KINDS  # SHIM
from marginal_abuse.data.suggested_rows import TEST as TEST  # SHIM
from marginal_abuse.data.suggested_rows import NEW as NEW  # SHIM
from marginal_abuse.data.suggested_rows import AGAIN as AGAIN  # SHIM
from marginal_abuse.data.suggested_rows import MARK as MARK  # SHIM
from marginal_abuse.data.suggested_rows import LATER as LATER  # SHIM
from marginal_abuse.data.suggested_rows import BOOKKEEPING as BOOKKEEPING  # SHIM
from marginal_abuse.data.suggested_rows import separate_suggested as marked_apart  # SHIM
from marginal_abuse.data.suggested_rows import link_suggested as rejoined  # SHIM
from marginal_abuse.data.suggested_rows import is_requeried as is_later  # SHIM
from marginal_abuse.data.suggested_rows import with_requeried_raters as with_later_raters  # SHIM
