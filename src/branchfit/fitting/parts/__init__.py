"""The parts of a classifier that are solved for, in memory and with no random numbers, and how they are weighed."""
