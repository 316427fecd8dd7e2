from functools import cache

import pytest

from models import families


@pytest.fixture(scope="session")
def built(tmp_path_factory):
    """Gives the folder of a family in one of the builder's forms, and its network in PyTorch."""
    root = tmp_path_factory.mktemp("families")
    source = cache(lambda name: families.source(name, root / name / "source"))
    folder = cache(lambda name, form: families.built(name, form, source(name), root / name / form))
    return lambda name, form="cpu-fp32": (folder(name, form), families.network(name, source(name)))
