"""A GPU that is not there. `pose.posing_as` puts it in place, for the simulator and for commands that only compile."""
