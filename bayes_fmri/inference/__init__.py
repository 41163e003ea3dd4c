"""Running samplers, building ArviZ results, and comparing MAP with MCMC, for any model."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
