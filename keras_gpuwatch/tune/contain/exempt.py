"""The places in which a script's writes are not undone, or not allowed."""

import os
import re
import tempfile
from collections.abc import Mapping

from keras_gpuwatch.tune.contain.paths import is_in

SHARED_MEMORY = "/dev/shm"

_NO_FILES = re.compile(r"/(dev/(?!shm(/|$))|proc/|sys/)|\\\\\.\\")
# Python's, inductor's and JAX's. A script may put JAX's anywhere, so it goes by its files' names.
_COMPILED = re.compile(
    r"[/\\](__pycache__|torchinductor_\w+)([/\\]|$)|-[0-9a-f]{64}-(cache|atime)$"
)
_PACKAGES = re.compile(r"[/\\](site|dist)-packages[/\\]")
# By the variable that moves it, where each cache is by default.
_COMPILERS_CACHES = {
    "CUDA_CACHE_PATH": "~/.nv/ComputeCache",
    "TRITON_CACHE_DIR": "~/.triton/cache",
    "TORCHINDUCTOR_CACHE_DIR": "~/.cache/torch/kernels",
    "CUPY_CACHE_DIR": "~/.cupy/kernel_cache",
    "NUMBA_CACHE_DIR": "~/.cache/numba",
}
_DOWNLOADS = {
    "KERAS_HOME": "~/.keras",
    "XDG_CACHE_HOME": "~/.cache",
    "HF_HOME": "~/.cache/huggingface",
    "TFDS_DATA_DIR": "~/tensorflow_datasets",
}


class Exempt:
    """Knows those places for one project and one environment."""

    def __init__(self, project: str, scratch: str, environment: Mapping[str, str]) -> None:
        self._project, self._scratch = project, scratch
        self._temporary = os.path.realpath(tempfile.gettempdir())
        self._compiled = self._folders(_COMPILERS_CACHES, environment)
        self._downloads = self._folders(_DOWNLOADS, environment)

    def is_free(self, path: str) -> bool:
        """Return whether it is no file, is ours, or is code that would only be compiled again."""
        if _NO_FILES.match(path) or _COMPILED.search(path):
            return True
        return any(is_in(path, folder) for folder in (self._scratch, *self._compiled))

    def is_download(self, path: str) -> bool:
        """Return whether it is in a cache of models and data sets."""
        return any(is_in(path, folder) for folder in self._downloads)

    def is_incidental(self, path: str) -> bool:
        """Return whether a new file there is a library's, which no real run will look for."""
        if is_in(path, self._project) and not is_in(self._temporary, self._project):
            return self.is_download(path)
        return is_in(path, self._temporary) or self.is_download(path)

    def _folders(self, defaults: Mapping[str, str], environment: Mapping[str, str]) -> list[str]:
        """Return those caches' folders, both the default ones and those that variables name.

        One that holds the project, the home or the temporary folder is more than a cache, and is
        left out.
        """
        named = [*defaults.values(), *filter(None, map(environment.get, defaults))]
        folders = [os.path.realpath(os.path.expanduser(name)) for name in named]
        others = self._project, os.path.realpath(os.path.expanduser("~")), self._temporary
        return [folder for folder in folders if not any(is_in(other, folder) for other in others)]


def is_installed(path: str) -> bool:
    """Return whether it belongs to a Python environment, which other programs use meanwhile."""
    return bool(_PACKAGES.search(path))
