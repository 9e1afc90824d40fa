"""Metrics, thresholds, calibration and fairness, all computed from stored predictions.

Nothing is imported here, so that serving can load the calibrator with NumPy alone.
"""
