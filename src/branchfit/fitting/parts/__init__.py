"""The parts of a hybrid head that are solved for, and take no gradient steps."""
