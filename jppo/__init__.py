"""Proximal Policy Optimization as pure JAX functions."""

import lazy_loader

from jppo import migrations

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
migrations.register_moved_classes()
