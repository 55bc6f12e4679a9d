"""Runs app.py under the real `spaces` package, with a stand-in for ZeroGPU's scheduler and no GPU.

The fork, the pickling and Stop are the package's own. A request whose token is "spent" has no quota.
"""

import os
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

from torch import _C, cuda, version

os.environ |= {"SPACES_ZERO_GPU": "true", "SPACES_ZERO_DEVICE_API_URL": "http://127.0.0.1:9/unused"}
ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT))

built_for, version.cuda = version.cuda, "12.8"  # `spaces` expects a CUDA build
_C._cuda_init = getattr(_C, "_cuda_init", None)
cuda._is_in_bad_fork = bool
from spaces.zero import client, config, torch  # noqa: E402
from spaces.zero.gradio import error  # noqa: E402

version.cuda = built_for


def schedule(request, **details):
    if request.headers.get("x-ip-token") == "spent":
        raise error("ZeroGPU quota exceeded", "You have exceeded your quota")
    return SimpleNamespace(allowToken="token", nvidiaIndex=0, nvidiaUUID="none", idle=True)


client.schedule = schedule
client.startup_report = lambda: print("ZeroGPU: a GPU function was found")
client.allow = lambda token: print(f"ZeroGPU: forked from {os.getppid()}", flush=True)
client.release = lambda token, **details: print("ZeroGPU: released", flush=True)
config.get_config = lambda: {"xlarge_threshold": None, "duration_factor": 1}
torch.init = torch.move = lambda *arguments, **details: None

if sys.argv[1:]:
    sys.argv[0] = "kvlens"
    runpy.run_module("kvlens", run_name="__main__")
else:
    runpy.run_path(str(ROOT / "app.py"), run_name="__main__")
