"""The rules, by subject. Each is a function from a report to its causes."""
