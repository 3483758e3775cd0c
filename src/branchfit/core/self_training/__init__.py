"""Learning from unlabelled text, by a head's own guesses or a teacher's."""
