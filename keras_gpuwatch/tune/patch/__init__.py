"""A change as an edit of the user's source: the diff, and writing it. Knows no framework."""
