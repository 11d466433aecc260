"""Engines: a `Spec` goes in; arrays and a status come out."""
