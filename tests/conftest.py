import sys
from importlib.util import find_spec

import pytest

from benchmarks import tiny

pytest_plugins = ["tests.browser"] if find_spec("playwright") else []  # `make test-oldest` has none


def pytest_collection_modifyitems(items):
    """Browser tests go last: from the first of them on, Playwright's event loop holds this thread."""
    items.sort(key=lambda item: item.get_closest_marker("browser") is not None)


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    """A tiny random Llama on disk."""
    return tiny.save(tiny.tiny_model(), tmp_path_factory.mktemp("tiny-llama"))


@pytest.fixture
def cli(monkeypatch, capsys):
    """Runs the command line in this process, and returns (exit status, stdout, stderr)."""
    from kvlens.cli import main

    def run(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["kvlens", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        return (exit_info.value.code or 0, *capsys.readouterr())

    return run
