"""The training methods, one to a file. Each is a small objective on the one streamed step."""

import importlib
import inspect

from megatune_engine.methods.base import Algorithm


def algorithm_for(method: str) -> type[Algorithm]:
    module = importlib.import_module(f"{__name__}.{method}")
    own = [cls for cls in vars(module).values() if inspect.isclass(cls) and cls.__module__ == module.__name__]
    (algorithm,) = (cls for cls in own if issubclass(cls, Algorithm))
    return algorithm
