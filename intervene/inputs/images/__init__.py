"""Images among the inputs: reading them, and finding the tokens and tensors of each."""
