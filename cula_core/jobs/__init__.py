"""What the commands that compile do, and the targets that they share."""
