"""What this backend adds to the shared schedule: tasks that take turns, row by row."""
