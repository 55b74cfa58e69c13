"""Neural control of the inverted pendulum: training cost beside closed-loop stabilisation.

`__init__.pyi` lists the public names. Each loads on first use, which keeps `import pendctl` instant.
"""

import lazy_loader

__version__ = "0.2.0"
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
