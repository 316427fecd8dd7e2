"""The models of the tests, examples and benchmarks. Importing this package needs no PyTorch."""
