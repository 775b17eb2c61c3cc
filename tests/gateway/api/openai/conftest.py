import openai
import pytest


def connect(gateway, kind=openai.OpenAI, **options):
    return kind(base_url=f"{gateway.url}/v1", api_key="unused", max_retries=0, **options)


@pytest.fixture
def sdk(system):
    with connect(system.gateway) as client:
        yield client


@pytest.fixture
def other_sdk(system):
    with connect(system.other_gateway) as client:
        yield client


@pytest.fixture
def async_sdk(system):
    return connect(system.gateway, openai.AsyncOpenAI)
