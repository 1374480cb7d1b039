"""The machine, apart from any framework: NVML, the host, and the thread that samples them."""
