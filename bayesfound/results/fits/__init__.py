"""The results of fitting a model."""
