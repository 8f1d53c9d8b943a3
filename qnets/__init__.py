"""Binary and ternary neural networks for PyTorch that freeze into real bits."""

import lazy_loader

# Names load on first use, from the stub beside this file, so that running a packed model never imports torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
