"""Predicting from the training rows, averaging fits, and measuring risk."""
