"""Examples from files of prompt pairs, data frames and data sets."""
