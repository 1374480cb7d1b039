"""What `keras_gpuwatch.start` calls as Python starts.

Such a file can hold no condition, so every process of the environment imports this module. It lies
outside the package so that this costs nothing more.
"""

import os


def start() -> None:
    """Begin to watch, if the flag is set."""
    if os.environ.get("KERAS_GPUWATCH"):
        from keras_gpuwatch.autoload import from_environment

        from_environment()
