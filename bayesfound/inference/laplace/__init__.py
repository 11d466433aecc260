"""Laplace's method, where to start it, and what its modes show of the model."""
