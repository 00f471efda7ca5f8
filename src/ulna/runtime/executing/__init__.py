"""Running a model: checking the arguments, picking the code for a call, and interpreting it."""
