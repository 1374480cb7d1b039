"""Ways to show a report: the terminal, the page and the TensorBoard tab."""
