"""Two workers on 127.0.0.1, the second with a slow loader. Run it in a new network namespace."""

import contextlib
import functools
import json
import os
import socket
import struct
import subprocess
import sys
import time

ADDRESSES = ["127.0.0.1:24561", "127.0.0.1:24562"]
STEPS = 14
# Long beside compiling: what tf.data prefetches during the first step is never waited for.
DELAY_S = 0.3


def launch():
    import fcntl

    with socket.socket() as probe:  # `ip link set lo up`
        fcntl.ioctl(probe, 0x8914, struct.pack("16sH22x", b"lo", 0x41))
    with contextlib.ExitStack() as stack:
        workers = []
        for rank in range(2):
            output = stack.enter_context(open(f"{rank}.txt", "w"))
            workers.append(subprocess.Popen([sys.executable, __file__, str(rank)], stderr=output))
            stack.callback(workers[-1].kill)
        return max(abs(worker.wait(timeout=120)) for worker in workers)


def on_jax(rank, delay_s):
    import jax
    from jaxlib import _jax

    gloo = _jax.make_gloo_tcp_collectives
    _jax.make_gloo_tcp_collectives = functools.partial(gloo, hostname="127.0.0.1")
    jax.distributed.initialize(
        ADDRESSES[0],
        2,
        rank,
        cluster_detection_method="deactivate",
        coordinator_bind_address=ADDRESSES[0],
    )
    from tests.support.stack import Batches, keras, small_model

    keras.utils.set_random_seed(0)
    keras.distribution.set_distribution(keras.distribution.DataParallel(auto_shard_dataset=False))
    return small_model(), Batches(STEPS, delay_s)


def on_torch(rank, delay_s):
    import torch

    from tests.support.stack import Batches, small_model

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    store = torch.distributed.FileStore("rendezvous", 2)
    torch.distributed.init_process_group("gloo", store=store, rank=rank, world_size=2)
    return small_model(), Batches(STEPS, delay_s)


def on_tensorflow(rank, delay_s):
    task = {"type": "worker", "index": rank}
    os.environ["TF_CONFIG"] = json.dumps({"cluster": {"worker": ADDRESSES}, "task": task})
    import tensorflow as tf

    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    from tests.support.stack import arrays, small_model

    def load(x, y):
        nap = tf.numpy_function(lambda: time.sleep(delay_s) or 0.0, [], tf.float64)
        return x, y + tf.cast(tf.reshape(nap, []), tf.float32)

    dataset = tf.data.Dataset.from_tensors(arrays(1)).repeat().map(load)
    with strategy.scope():
        model = small_model()
    return model, strategy.distribute_datasets_from_function(lambda context: dataset)


def work(rank):
    set_up = globals()[f"on_{os.environ.get('KERAS_BACKEND', 'tensorflow')}"]
    model, data = set_up(rank, delay_s=DELAY_S * rank)
    from keras_gpuwatch import GPUWatch

    model.fit(data, steps_per_epoch=STEPS, callbacks=[GPUWatch(profile_steps=None)], verbose=0)


if __name__ == "__main__":
    sys.exit(work(int(sys.argv[1])) if sys.argv[1:] else launch())
