# SHIM
from marginal_abuse.tasks.kinds import sigmoid as sigmoid  # SHIM
