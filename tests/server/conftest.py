import pytest

from tests.server.servers import Server, save_model


@pytest.fixture(scope="package")
def folder(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="package")
def server(folder, tmp_path_factory):
    flags = "--shares", "3,1,2", "--bits", 8, "--max-queue", 24, "--served-model-name", "tiny/<b>"
    with Server(tmp_path_factory.mktemp("server") / "log", folder, *flags) as server:
        yield server
