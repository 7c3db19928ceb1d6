"""Images: open, salvage, orient, convert and resize."""
