"""Draws from the posterior, and what is computed from them."""
