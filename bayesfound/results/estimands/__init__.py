"""Questions put to any fit: effects, means, slopes and contrasts."""
