"""`make test-space`: the files that `make space` uploads, installed as a Space installs them."""

import subprocess
import sys
from contextlib import closing

import httpx
import pytest
from gradio_client import Client
from gradio_client.exceptions import AppError

from benchmarks.serving import ROOT, serving
from deploy.space import upload
from tests.hub_stand_in import stand_in_hub

pytestmark = pytest.mark.timeout(1800)
SPACE = {
    "SYSTEM": "spaces",
    "SPACE_ID": "someone/kv-lens",
    "SPACE_AUTHOR_NAME": "someone",
    "SPACE_REPO_NAME": "kv-lens",
    "GRADIO_SSR_MODE": "true",
    "GRADIO_SERVER_NAME": "127.0.0.1",  # a Space's is 0.0.0.0
    "PYTHONPATH": "",
}


@pytest.fixture(scope="module")
def space(tmp_path_factory):
    """The checkout, and the Python that runs it."""
    checkout, environment = tmp_path_factory.mktemp("checkout"), tmp_path_factory.mktemp("environment")
    with stand_in_hub(tmp_path_factory.mktemp("hub")) as hub:
        upload(SPACE["SPACE_ID"])
    for name, content in hub.files.items():
        (checkout / name).parent.mkdir(parents=True, exist_ok=True)
        (checkout / name).write_bytes(content)
    subprocess.run([sys.executable, "-m", "venv", environment], check=True)
    python = environment / "bin" / "python"
    packages = ["-r", checkout / "requirements.txt", "gradio[oauth,mcp]", "spaces"]
    subprocess.run([python, "-m", "pip", "install", "--quiet", *packages], cwd=environment, check=True)
    return checkout, python


def test_a_cpu_space_serves_the_page_and_the_api_in_public_mode(space):
    checkout, python = space
    with serving(checkout, ["app.py"], python, **SPACE) as address:
        assert "Recorded run" in httpx.get(address + "config", timeout=60).text
        client = Client(address, verbose=False)
        caches = ["quanto:2", "hqq:4", "packed:2"]
        run = client.predict(preset="question", caches=caches, max_new_tokens=8, api_name="/compare")
        assert (run["status"], run["environment"]["engine"]) == ("done", "compiled")
        assert [lane["error"] for lane in run["lanes"]] == [None] * 4
        with pytest.raises(AppError, match="only the models in its menu"):
            client.predict(prompt="Hi", model=str(checkout), api_name="/compare")
        client.close()


def test_a_zerogpu_space_starts_from_app_py(space):
    checkout, python = space
    with (
        serving(checkout, [ROOT / "tests" / "zerogpu_stand_in.py"], python, **SPACE) as address,
        closing(Client(address, verbose=False)) as client,
    ):
        run = client.predict(preset="question", max_new_tokens=8, api_name="/compare")
    assert (run["environment"]["engine"], [lane["error"] for lane in run["lanes"]]) == (
        "compiled",
        [None] * 3,
    )
    log = (checkout / "log.txt").read_text()
    assert ("a GPU function was found" in log, "asked for" in log) == (True, False)
