"""Lightning modules, objectives, schedules, callbacks and the runner for a stage."""
