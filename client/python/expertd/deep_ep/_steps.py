"""Keeps a buffer in step with the other ranks' after one of its calls is refused."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from .._errors import InvalidError

Method = TypeVar("Method", bound=Callable[..., Any])


def in_step(method: Method) -> Method:
    """A refusal holds up all of the buffer's groups, and not only the one that it was meant for."""

    @functools.wraps(method)
    def call(buffer: Any, *arguments: Any, **keywords: Any) -> Any:
        groups = buffer._groups
        try:
            if groups.refusal is not None:
                raise InvalidError(f"an earlier call was refused ({groups.refusal})")
            return method(buffer, *arguments, **keywords)
        except BaseException as error:
            groups.abandon(error)
            raise

    return cast(Method, call)
