"""Running a batch through the model by a plan."""
