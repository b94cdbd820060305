"""Perseus under Horovod's name. `perseus alias status` says why it is found."""

_IS_ALIAS = True  # before Perseus is imported, which then leaves DDP alone

from perseus.alias import imports as _imports  # noqa: E402

__version__ = "0.28.1"  # the release whose API this is

__getattr__ = _imports.submodules_on_demand(__name__)
_imports.take_over_or_give_way()
