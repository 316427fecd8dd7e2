"""`onnxruntime.training` for a current runtime: change the imports. See docs/migration.md."""

__all__ = ["api", "artifacts", "onnxblock"]
