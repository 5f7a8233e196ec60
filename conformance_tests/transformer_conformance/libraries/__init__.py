"""The array libraries that an implementation may be written in."""

from transformer_conformance.libraries.base import Library
from transformer_spec import InputError
from transformer_spec.errors import extras


def load_library(name: str, device: str | None) -> Library:
    if name == "numpy":
        from transformer_conformance.libraries.numpy_library import NumPyLibrary

        return NumPyLibrary(device)
    if name == "torch":
        with extras():
            from transformer_conformance.libraries.torch_library import TorchLibrary

        return TorchLibrary(device)
    if name == "triton":
        with extras():
            from transformer_conformance.libraries.kernel_library import KernelLibrary

        return KernelLibrary(device)
    if name == "jax":
        with extras():
            from transformer_conformance.libraries.jax_library import JaxLibrary

        return JaxLibrary(device)
    raise InputError(f"an adapter's library is 'numpy', 'torch', 'triton' or 'jax', not {name!r}")
