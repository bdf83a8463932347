"""`cula compare`: measure compiles, and set them side by side."""
