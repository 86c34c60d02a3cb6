"""The tests in this folder use one loopback Hub and one client subprocess, since those take seconds to start."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest

from hub_client import Client, start_client
from hub_server import HubServer


@pytest.fixture(scope="session")
def running_hub():
    with HubServer() as server:
        yield server


@pytest.fixture
def hub(running_hub):
    running_hub.reset()
    return running_hub


@pytest.fixture(scope="session")
def client(running_hub, tmp_path_factory):
    environment = running_hub.environment(tmp_path_factory.mktemp("home"))
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), start_client, (environment,)) as pool:
        yield Client(pool)


@pytest.fixture
def name(running_hub):
    """A repository name that no cache has seen."""
    return f"acme/repo{len(running_hub.repositories)}"
