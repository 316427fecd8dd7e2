import pytest


@pytest.fixture(params=[False, True], ids=["launched", "replayed"])
def cuda_graph(request, device):
    if request.param and device == "cpu":
        pytest.skip("this needs --device cuda")
    return request.param
