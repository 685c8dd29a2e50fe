"""PyTorch modules on Tempra: `tempra.compile`, and the back end of `torch.compile`."""

from tempra.torch._backend import backend
from tempra.torch._lower import FallbackWarning
from tempra.torch._module import Module, compile
from tempra.torch._piece import synchronize

__all__ = ["FallbackWarning", "Module", "backend", "compile", "synchronize"]
