"""The `keras-gpuwatch` command."""
