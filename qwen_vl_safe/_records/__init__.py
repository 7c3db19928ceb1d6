"""What is written down: versioned JSON Lines, the ledger, and causes in groups."""
