"""Calibration and the search for a cure."""
