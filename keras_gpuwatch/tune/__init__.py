"""`try` and `verify`: time changes on the user's own job, and observe whether they train the same.

They propose and word no change: `diagnosis/changes/` does that.
"""
