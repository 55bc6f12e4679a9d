"""Runs app.py under the real `spaces` package, with a stand-in for ZeroGPU's scheduler and no GPU.

The fork, the pickling, Stop and the factor on a duration are the package's own. A request whose token is
"spent" has no quota.
"""

import os
import runpy
import sys
from collections import defaultdict
from datetime import timedelta
from pathlib import Path

from httpx import codes
from torch import _C, cuda, version

os.environ |= {"SPACES_ZERO_GPU": "true", "SPACES_ZERO_DEVICE_API_URL": "http://127.0.0.1:9/unused"}
sys.path[0] = str(Path.cwd())

built_for, version.cuda = version.cuda, "12.8"  # `spaces` expects a CUDA build
_C._cuda_init = getattr(_C, "_cuda_init", None)
cuda._is_in_bad_fork = bool
from spaces.zero import api, client, config, torch, utils  # noqa: E402

version.cuda = built_for


class Scheduler:
    """Each visitor is anonymous, and is charged all that was asked for."""

    left = defaultdict(lambda: 120, spent=0)

    def schedule(self, token, duration_seconds, **details):
        print(f"ZeroGPU: asked for {duration_seconds} s", flush=True)
        if duration_seconds > self.left[token]:
            return api.QuotaInfos(left=self.left[token], wait=timedelta(hours=9)), api.ScheduleMetadata()
        self.left[token] -= duration_seconds
        granted = api.ScheduleResponse(allowToken="token", nvidiaIndex=0, nvidiaUUID="none", idle=True)
        return granted, api.ScheduleMetadata()

    def startup_report(self):
        return reported("a GPU function was found")

    def allow(self, **details):
        return reported(f"forked from {os.getppid()}")

    def release(self, **details):
        return reported("released")


def reported(event):
    print(f"ZeroGPU: {event}", flush=True)
    return codes.OK


client.api_client, utils.self_cgroup_device_path = Scheduler, str
config._read_gpu_information = lambda: "Model: NVIDIA RTX PRO 6000 Blackwell Server Edition"
config.get_config.cache_clear()
torch.init = torch.move = lambda *arguments, **details: None

if sys.argv[1:]:
    sys.argv[0] = "kvlens"
    runpy.run_module("kvlens", run_name="__main__")
else:
    runpy.run_path("app.py", run_name="__main__")
