"""What users call first, and where plots are attached to results."""
