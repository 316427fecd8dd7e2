"""`OrtgradError` as a public name: lazy loading reaches only this package's own modules."""

from gradient_builders.errors import OrtgradError as OrtgradError
