"""Uploads KV Lens to a Hugging Face Space, and creates that if need be. Sign in first: `hf auth login`.

The Hub refuses a git push of this repository for the pictures in its history, which a Space does not need.
"""

import argparse
import sys
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, SpaceHardware
from huggingface_hub.errors import HfHubHTTPError, HFValidationError

from kvlens.errors import InputError, first_line

ROOT = Path(__file__).parents[1]
FILES = (
    "README.md",
    "app.py",
    "requirements.txt",
    "pyproject.toml",
)  # the last lets pip install from a Space
FOLDERS = ("components/", "kvlens/", "presets/")
_ADVICE = {
    401: "Sign in with `hf auth login`, or set HF_TOKEN.",
    402: "This account cannot have that hardware. A free one can have zero-a10g, which is ZeroGPU.",
    403: "The token needs leave to write there. Check the name before the slash.",
    429: "It has had too many requests. Try again in a few minutes.",
}


def needed_files() -> list[str]:
    paths = (path.relative_to(ROOT) for folder in FOLDERS for path in (ROOT / folder).rglob("*"))
    kept = (path for path in paths if not any(part.startswith((".", "__pycache__")) for part in path.parts))
    return [*FILES, *sorted(path.as_posix() for path in kept if (ROOT / path).is_file())]


def upload(space: str, hardware: str = SpaceHardware.ZERO_A10G.value) -> str:
    """In one commit, so that the Space is built once. Returns its address."""
    hub, files = HfApi(), needed_files()
    if space.count("/") != 1:
        raise InputError("Name the Space with its owner: make space SPACE=user/name")
    try:
        address = hub.create_repo(
            space,
            repo_type="space",
            space_sdk="gradio",
            space_hardware=SpaceHardware(hardware),
            exist_ok=True,
        )
        there = hub.list_repo_files(space, repo_type="space")
        outdated = [name for name in there if name.startswith(FOLDERS) and name not in files]
        changes = [*map(CommitOperationDelete, outdated)]
        hub.create_commit(
            space,
            [*changes, *(CommitOperationAdd(name, ROOT / name) for name in files)],
            repo_type="space",
            commit_message="Upload KV Lens",
        )
    except HFValidationError as error:
        raise InputError(f"{space} is no name for a Space: {first_line(error)}") from error
    except HfHubHTTPError as error:
        advice = _ADVICE.get(error.response.status_code, "")
        reason = error.server_message or first_line(error)
        raise InputError(f"The Hub refused the upload ({reason}). {advice}") from error
    return str(address)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("space", help="user/name")
    hardware = [each.value for each in SpaceHardware]
    parser.add_argument("--hardware", choices=hardware, default="zero-a10g", help="of a new Space")
    arguments = parser.parse_args()
    try:
        print(f"Uploaded. The Space is being built at {upload(arguments.space, arguments.hardware)}")
    except InputError as error:
        sys.exit(f"Error: {error}")


if __name__ == "__main__":
    main()
