"""Changes to the input that are safe to follow, for training's data and for validation's."""
