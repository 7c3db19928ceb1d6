"""From whatever names or holds media to bytes that can be opened."""
