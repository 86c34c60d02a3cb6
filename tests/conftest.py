import logging
import os

import pytest
from hypothesis import HealthCheck, settings

from object_server import ObjectServer, clean_environment

clean_environment(os.environ)  # so that no test can reach a real account
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "8")
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")  # the arrays are tiny, so compiling is most of the time
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
logging.getLogger("fastloader.kernels").disabled = True  # which test is the first to compile is a matter of chance

ENDPOINTS = [None, *filter(None, [os.environ.get("FASTLOADER_TEST_S3")])]

settings.register_profile(
    "quick", derandomize=True, database=None, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def cache_dir(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("FASTLOADER_CACHE_DIR", str(folder))
    return folder


@pytest.fixture
def tasks_of_3_kb():
    from helpers import small_tasks  # not at the top, since it imports JAX before the variables above are set

    with small_tasks():
        yield


@pytest.fixture(scope="session")
def running_server(tmp_path_factory):
    root = tmp_path_factory.mktemp("objects")
    with ObjectServer(root) as server:
        yield server


@pytest.fixture
def server(running_server):
    """The loopback object store, with its default settings."""
    running_server.reset()
    return running_server


@pytest.fixture(scope="module", params=ENDPOINTS, ids=lambda endpoint: "real" if endpoint else "loopback")
def endpoint(request):
    return request.param


@pytest.fixture
def remote(server, endpoint):
    from helpers import Remote

    return Remote(server, endpoint)
