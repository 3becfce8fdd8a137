"""Files: the saved form, CSV tables and the Hugging Face Hub."""
