"""What only the model can say of a dataset's answers."""
