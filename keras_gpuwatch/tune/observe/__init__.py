"""Looks at what a version of the script consumes and computes, for the judge."""
