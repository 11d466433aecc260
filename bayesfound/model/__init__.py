"""The assembled latent Gaussian model, and its NumPyro program."""
