"""What a command's TARGET names: an op, or a function of the user's."""
