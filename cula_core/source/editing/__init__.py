"""Changes to a file that leave all else as it is: pieces of new code, imports, and the patch that joins them."""
