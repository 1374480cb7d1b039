"""`try`: times changes on the user's own model and data. A new trial is one class in `kinds/`."""
