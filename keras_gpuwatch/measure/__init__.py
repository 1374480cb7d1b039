"""Turns the events of a fit into figures. Knows no framework."""
