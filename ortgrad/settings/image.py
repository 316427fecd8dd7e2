"""How a model's image input is prepared."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self


@dataclass(frozen=True)
class ImageSettings:
    """Plain values, fit for JSON."""

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> Self:
        """From a preprocessor's config, which may be empty or of another kind."""
        return cls()

    def with_options(self, options: Mapping[str, Any]) -> Self:
        return self

    def written(self, config: Mapping[str, Any]) -> dict[str, Any]:
        """The preprocessor's config, changed where it says something else."""
        return dict(config)
