"""The row pass: sums of the log likelihood and its derivatives over blocks of rows."""
