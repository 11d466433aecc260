"""Engines: a `LatentModel` goes in; arrays and a status come out."""
