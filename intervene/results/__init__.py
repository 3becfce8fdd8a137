"""What every analysis gives back: scores, intervals, flags and tables."""
