"""Learning code only: networks, losses and updates. It uses no Ray, file I/O or simulator."""

import pkgutil

import lazy_loader

# Each submodule is imported on first attribute access, since most of them import torch.
__getattr__, __dir__, _ = lazy_loader.attach(
    __name__, [module.name for module in pkgutil.iter_modules(__path__)]
)
