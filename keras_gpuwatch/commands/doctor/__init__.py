"""`keras-gpuwatch doctor`: will Keras use my GPU, which one, and if not, why not?"""

import json
from argparse import Namespace

from keras_gpuwatch.commands.doctor.facts import examine
from keras_gpuwatch.commands.doctor.verdict import conclude, render
from keras_gpuwatch.console import show
from keras_gpuwatch.record.codec import encode


def run(arguments: Namespace) -> int:
    """Print the answer. Return 0 if there is one, even a no, and 1 if there is none."""
    answer = conclude(examine())
    if arguments.json:
        show(json.dumps(encode(answer), indent=2))
    else:
        show(render(answer))
    return 1 if answer.will_use_gpu is None else 0
