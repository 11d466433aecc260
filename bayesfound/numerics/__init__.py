"""Array kernels that know nothing of tables or formulas."""
