"""The registry, with every built-in rule, lowering and fusion in it."""

import importlib
import pkgutil

from gradient_builders import fusions, lowerings, rules
from gradient_builders.core.registry import Rule, RuleBook, Rules, register_gradient

__all__ = ["Rule", "RuleBook", "Rules", "register_gradient"]

for _package in (rules, lowerings, fusions):
    for _module in pkgutil.walk_packages(_package.__path__, f"{_package.__name__}."):
        importlib.import_module(_module.name)
