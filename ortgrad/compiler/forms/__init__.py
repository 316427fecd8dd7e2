"""The forms in which a node can run. A rule states a derivative, and a form computes it."""

import importlib
import pkgutil

for _module in pkgutil.walk_packages(__path__, f"{__name__}."):
    importlib.import_module(_module.name)
