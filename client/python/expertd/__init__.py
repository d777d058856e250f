"""Dispatch tokens to experts and combine the results, through the node's expertd."""

from ._errors import Error

__all__ = ["Error"]
