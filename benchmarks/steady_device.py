"""A model whose step takes a fixed time while the host's cores stay free, as on a GPU.

Real compute on a shared CPU varies by more than the errors that the benchmarks look for.
"""

import ctypes
import functools
import subprocess
import time
from pathlib import Path

import numpy as np
from common import BACKEND, FEATURES, keras

# A Python callback would make JAX run the step synchronously, so there the sleep is a native op.
_JAX_OP = """
#include <unistd.h>
#include "xla/ffi/api/ffi.h"
namespace ffi = xla::ffi;
static ffi::Error Run(ffi::AnyBuffer, int32_t micros, ffi::ResultBuffer<ffi::F32> zero) {
  usleep(micros);
  *zero->typed_data() = 0;
  return ffi::Error::Success();
}
XLA_FFI_DEFINE_HANDLER_SYMBOL(Nap, Run,
    ffi::Ffi::Bind().Arg<ffi::AnyBuffer>().Attr<int32_t>("micros").Ret<ffi::Buffer<ffi::F32>>());
"""


@functools.cache
def _jax_nap():
    import jax

    Path("nap.cc").write_text(_JAX_OP)
    flags = ["-std=c++17", "-w", "-shared", "-fPIC", f"-I{jax.ffi.include_dir()}"]
    subprocess.run(["c++", *flags, "nap.cc", "-o", "nap.so"], check=True)
    jax.ffi.register_ffi_target("nap", jax.ffi.pycapsule(ctypes.CDLL("./nap.so").Nap))
    return jax.ffi.ffi_call("nap", jax.ShapeDtypeStruct((), "float32"))


class Nap(keras.layers.Layer):
    def __init__(self, seconds):
        super().__init__()
        self.seconds = seconds

    def compute_output_shape(self, shape):
        return shape

    def call(self, x):
        if BACKEND == "jax":
            return x + _jax_nap()(x, micros=np.int32(1e6 * self.seconds))
        if BACKEND == "torch":
            time.sleep(self.seconds)
            return x
        import tensorflow as tf

        zero = tf.numpy_function(self._sleep, [x], tf.float32, stateful=False)
        return x + tf.reshape(zero, [])

    def _sleep(self, x):
        time.sleep(self.seconds)
        return np.float32(0)


def steady_model(compute_ms, **compile_options):
    layers = [keras.Input((FEATURES,)), Nap(compute_ms / 1000), keras.layers.Dense(1)]
    model = keras.Sequential(layers)
    model.compile(keras.optimizers.SGD(1e-4), "mse", **compile_options)
    return model
