"""Reports: one HTML file each, which needs nothing else to open."""
