"""Knows which of the user's functions made a fit. Imported as Python starts."""

import functools
import sys
import traceback
import weakref
from types import CodeType
from typing import Any

from keras_gpuwatch.after_import import after_import
from keras_gpuwatch.backends.places import is_users

_compilers: weakref.WeakKeyDictionary[Any, frozenset[CodeType]] = weakref.WeakKeyDictionary()


def note_compilers() -> None:
    """From now on, note the user's functions that are running when a model is compiled."""

    def wrap(keras: Any) -> None:
        compile_model = keras.Model.compile

        @functools.wraps(compile_model)
        def noting_compiler(model: Any, *args: Any, **kwargs: Any) -> Any:
            note_compiler(model)
            return compile_model(model, *args, **kwargs)

        keras.Model.compile = noting_compiler

    for name in ("keras", "tf_keras"):
        after_import(name, wrap)


def note_compiler(model: Any) -> None:
    """Add the running functions. A tuner may compile again what the user's function has."""
    _compilers[model] = makers_of(model)


def makers_of(model: Any) -> frozenset[CodeType]:
    """Return the code of the user's functions that compiled the model, or that are running now."""
    running = (frame.f_code for frame, _ in traceback.walk_stack(sys._getframe()))
    own = frozenset(code for code in running if is_users(code.co_filename))
    return own | _compilers.get(model, frozenset())
