"""Tables, files and formulas."""
