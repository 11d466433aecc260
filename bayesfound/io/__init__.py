"""Fits as files: JSON and arrays inside netCDF."""
