# SHIM
from marginal_abuse.stats.calibration import Calibrator  # noqa  # SHIM
from marginal_abuse.stats.calibration import reliability  # noqa  # SHIM
