"""'A tool that I cannot edit trains with Keras. Is it using my GPU, and is this normal?'

Set the flag for its process. Here the tool is ../flag.py; docs/usage.md has the recipe for Rasa.
"""

import os
import subprocess
import sys
from pathlib import Path

from keras_gpuwatch import load_report

tool = Path(__file__).parents[1] / "flag.py"
flag = {"KERAS_GPUWATCH": "1", "KERAS_GPUWATCH_LOG_DIR": "logs/tool"}
subprocess.run([sys.executable, tool], env=os.environ | flag, check=True)

report = load_report("logs/tool")
print(f"Read back afterwards: {report.devices.summary}; {report.verdict}")
