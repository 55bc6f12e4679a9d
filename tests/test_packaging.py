"""The wheel, and the repository as a Space."""

import json
import os
import shutil
import subprocess
import sys
import urllib.request

import yaml

from benchmarks.serving import ROOT, serving


def test_an_install_runs_the_app_and_the_command_line_from_any_folder(tmp_path, tiny_folder):
    source, site, elsewhere = tmp_path / "source", tmp_path / "site", tmp_path / "elsewhere"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build"))
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", site, source], check=True
    )
    installed = {path.name for path in site.iterdir() if path.suffix != ".dist-info"}
    assert installed - {"bin", "Scripts"} == {"kvlens", "kvlens_app", "kvlens_presets"}
    for ours, theirs in (("kvlens", "kvlens"), ("components", "kvlens_app"), ("presets", "kvlens_presets")):
        files = [path.relative_to(source / ours) for path in (source / ours).rglob("*.*")]
        assert [path for path in files if not (site / theirs / path).exists()] == []

    elsewhere.mkdir()
    environment = {
        "PYTHONPATH": str(site),
        "KVLENS_KERNELS": "torch",
    }  # a new place would mean a new compilation
    arguments = [
        "compare",
        "--model",
        tiny_folder,
        "--prompt",
        "Hi",
        "--cache",
        "half",
        "--max-new-tokens",
        "2",
        "--json",
    ]
    output = subprocess.check_output(
        [sys.executable, "-m", "kvlens", *arguments], cwd=elsewhere, env=os.environ | environment
    )
    assert [lane["cache"] for lane in json.loads(output)["lanes"]] == ["full", "half"]
    with serving(elsewhere, ["-m", "kvlens", "app"], **environment) as address:
        assert "Recorded run" in urllib.request.urlopen(address + "config").read().decode()


def test_the_readme_makes_the_repository_a_space():
    space = yaml.safe_load((ROOT / "README.md").read_text(encoding="utf-8").split("---\n")[1])
    requirements = (ROOT / "requirements.txt").read_text().split()
    assert (space["sdk"], space["python_version"]) == ("gradio", "3.12")
    assert f"gradio=={space['sdk_version']}" in requirements
    assert (ROOT / space["app_file"]).is_file()
    assert len(space["short_description"]) <= 60
