"""The base of the classes that `with` closes."""

import abc
from typing import TypeVar

_Self = TypeVar("_Self")


class Closing(abc.ABC):
    @abc.abstractmethod
    def close(self) -> None: ...

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
