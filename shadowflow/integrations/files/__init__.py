"""Files: the serving function changes the real ones, and a shadow changes private copies."""
