"""Priors: of single parameters, and the Gaussian ones of runs of coefficients."""
