"""Predictions from draws of the linear predictor."""
