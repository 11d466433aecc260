"""Pictures of fits, and the HTML report."""
