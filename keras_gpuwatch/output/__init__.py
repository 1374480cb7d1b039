"""Ways to show a record: event files, the terminal, HTML and the TensorBoard tab."""
