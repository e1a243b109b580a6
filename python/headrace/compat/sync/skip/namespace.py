"""Lets one name stand for several skip connections."""

from headrace._C import Namespace

__all__ = ["Namespace"]
