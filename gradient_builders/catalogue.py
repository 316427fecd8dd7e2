"""The registry, with every built-in rule, lowering and pattern, and the rules of other packages."""

import importlib
import importlib.metadata
import pkgutil

from gradient_builders import batching, lowerings, patterns, rules
from gradient_builders.core.registry import Rule, RuleBook, Rules, register_gradient
from gradient_builders.errors import OrtgradError, quoted

__all__ = ["Rule", "RuleBook", "Rules", "register_gradient"]

for _package in (rules, lowerings, patterns, batching):
    for _module in pkgutil.walk_packages(_package.__path__, f"{_package.__name__}."):
        importlib.import_module(_module.name)

for _entry in importlib.metadata.entry_points(group="ortgrad.rules"):
    try:
        _entry.load()
    except Exception as error:  # going on without them could change a gradient
        raise OrtgradError(
            f"The installed rules {quoted(_entry.value)} failed to load. Repair or uninstall their "
            f"package. {type(error).__name__}: {error}"
        ) from error
