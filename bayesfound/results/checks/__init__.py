"""Whether a fit describes its rows: tests on residuals, each with a remedy."""
