"""What is asked for: typed requests, the arithmetic of sizes and counts, limits, and the Job."""
