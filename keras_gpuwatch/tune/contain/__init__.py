"""Lets a user's script run for a measurement, and leaves their files as they were.

Each effect of the script is announced before it happens: by the kernel on Linux (`kernel.py`), and
otherwise by Python (`hooks.py`). The `Keeper` stops it, or has the `Journal` set aside what it is
about to change. Nothing here guesses which code writes.
"""
