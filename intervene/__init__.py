"""Interventions and Distributed Alignment Search for PyTorch and Hugging Face models."""

import lazy_loader

__version__ = "0.3.0"

# The public names are listed in __init__.pyi. They load late, because torch takes seconds to
# import, and `intervene --help` must not wait for it.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
