"""What is written down about skips and repairs."""
