"""Users' own NumPyro programs, and a roughness prior to put in them."""
