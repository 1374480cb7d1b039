"""Lets a user's script run for a measurement, and leaves their files as they were.

Three kinds of process take part:

- The command uses `guard.py`, or `this_process.py` for `try_changes`.
- The keeper (`keeper.py`) is a process of its own, so that it outlives a command that is killed.
  It starts the script, answers each of its effects, and puts the files back.
- Each Python of the script enters through `inside.py`.

An effect is announced before it happens: by the kernel on Linux (`kernel.py`), and otherwise by
Python (`hooks.py`). Nothing here guesses which code writes.
"""
