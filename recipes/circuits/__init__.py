"""Two known circuits of GPT-2 by edge attribution, and an explanation of a DAS direction."""
