"""Modes where the prior or the likelihood has a corner."""
