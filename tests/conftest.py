import pytest

from tests.support.models import local_model


@pytest.fixture(scope="session")
def smol():
    return local_model()
