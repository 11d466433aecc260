"""Factorisations, bases and reductions, which know nothing of tables or formulas."""
