"""`%load_ext keras_gpuwatch`, and the magics."""

import sys
from typing import Any

from keras_gpuwatch import autoload, options
from keras_gpuwatch.diagnosis.next_steps import shell_argument


def load_ipython_extension(shell: Any) -> None:
    """Watch every Keras call of this kernel. Options that `enable()` has set are kept."""
    chosen = vars(options.for_process())
    autoload.enable(**{name: value for name, value in chosen.items() if value is not None})
    register_magics(shell)


def unload_ipython_extension(shell: Any) -> None:
    """Stop watching calls that have no callback of ours."""
    autoload.disable()


def register_magics(shell: Any) -> None:
    """Add the magics that our advice names. A second call changes nothing."""

    def run_command(line: str) -> None:
        """Run a command of keras-gpuwatch with this kernel's Python, as in `%gpuwatch doctor`."""
        # `!keras-gpuwatch` would need the kernel's environment to be on the PATH.
        shell.system(f"{shell_argument(sys.executable)} -m keras_gpuwatch {line}")

    def try_cell(line: str, cell: str) -> None:
        """`%%gpuwatch try` runs this cell up to its fit, and measures fixes in place of training.

        Its options are `--seconds N`, `--only ID,...` and `--allow-network`.
        """
        from keras_gpuwatch.notebook import magic  # watching needs nothing of `tune`

        magic.try_cell(shell, line, cell)

    shell.register_magic_function(run_command, "line", "gpuwatch")
    shell.register_magic_function(try_cell, "cell", "gpuwatch")
