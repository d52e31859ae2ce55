"""The embedded model: open weights, run on this machine."""

from sekisho.models.local.model import Local

__all__ = ["Local"]
