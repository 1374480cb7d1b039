"""A fit inside the script's process: running it briefly, with or without changes."""
