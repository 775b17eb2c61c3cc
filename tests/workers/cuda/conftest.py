import pytest


@pytest.fixture
def pretended():
    from tests.support.pretended_gpu import pretended_gpu

    with pretended_gpu():
        yield "pretended"


@pytest.fixture(params=["pretended", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """The same test on a CPU that stands in for a GPU, and on a real one."""
    return request.getfixturevalue("pretended") if request.param == "pretended" else "cuda"
