"""The owner of one watched call, and the listener that every driver tells."""
