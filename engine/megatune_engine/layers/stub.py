"""A module that takes another's place in a model."""

from collections.abc import Callable
from typing import Any

from torch import nn


class Stub(nn.Module):
    """Its attributes are those of `module`, and a call goes to `run`."""

    def __init__(self, module: nn.Module, run: Callable[..., Any]) -> None:
        super().__init__()
        self.__dict__.update(_module=module, _run=run)  # not as a submodule

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__dict__["_module"], name)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._run(*args, **kwargs)
