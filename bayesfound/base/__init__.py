"""What every layer needs: errors, limits, threads and the names of saved records."""
