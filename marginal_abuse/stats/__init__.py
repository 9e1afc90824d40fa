"""Statistics on arrays: metrics, intervals, calibration, thresholds and gaps between rater groups.

Import from the modules. This file imports none of them, so that a bundle can load its
`calibration.Calibrator` with NumPy alone.
"""
