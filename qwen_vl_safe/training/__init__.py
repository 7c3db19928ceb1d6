"""For trainers: processor inputs, token counts, frames by time, and skipping bad records."""
