import pytest

from tests.support.models import local_model

# Each file runs in one process. These take longest, so they start first, and the processes end together.
_SLOWEST = (
    "tests/test_faults.py",
    "tests/admin/test_doctor.py",
    "tests/discovery/kube/test_end_to_end.py",
    "tests/extproc/test_grpc_server.py",
    "tests/server/test_app.py",
    "tests/cli/test_commands.py",
    "tests/sim/replay/test_ranking.py",
)


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests that are too slow for CI")


def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("slow") and not config.getoption("--slow"):
            item.add_marker(pytest.mark.skip(reason="it runs with --slow"))
    items.sort(key=lambda item: not item.nodeid.startswith(_SLOWEST))


@pytest.fixture(scope="session")
def smol():
    return local_model()
