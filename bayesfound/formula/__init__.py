"""From the text of a formula to expressions that can be evaluated on a table."""
