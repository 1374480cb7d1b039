"""What a watched fit leaves behind: frozen dataclasses, and JSON in and out."""
