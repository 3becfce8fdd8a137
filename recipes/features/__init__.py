"""Corrected gradients against plain ones, and features and neurons beside DAS."""
