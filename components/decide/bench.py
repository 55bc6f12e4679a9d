"""The Bench view."""

import re

import gradio as gr

from kvlens.errors import InputError
from kvlens.experiments.bench import bench
from kvlens.experiments.bench.workloads import workload_preset, workload_presets
from kvlens.runner import Task
from kvlens.runs.bench import DEFAULT_CACHES, MOST_ROWS, BenchSettings, BenchWorkload
from kvlens.runs.plan import parse_size

from ..shell import limits
from ..shell.menus import ModelMenu, cache_menu
from ..shell.run_view import RunView
from ..shell.services import Services
from ..shell.theme import QUIET
from ..shell.values import Values

USUAL_PROBES = 3  # of a search for the largest batch
_INTRODUCTION = (
    "How fast is each cache, and how much memory does it take, as prompts get longer and more of them run "
    "at once? A workload is written input × output × batch: 512x16x4 is four prompts of 512 tokens, each "
    "answered with 16. A small cache pays most where memory limits the batch, so try a budget too. "
    "It includes the weights."
)


class BenchView:
    def __init__(self, services: Services) -> None:
        self._services, view = services, RunView(services, "bench")
        presets = workload_presets()
        with gr.Row(elem_classes="workbench"):
            with gr.Column(elem_classes="controls", min_width=0):
                self.model = ModelMenu(services, "Model to bench")
                self.caches = cache_menu("Caches to bench", list(DEFAULT_CACHES))
                preset = gr.Dropdown(
                    [(f"{each.name}: {each.title}", each.name) for each in presets], label="Workload preset"
                )
                self.workloads = gr.Textbox(
                    _shapes(presets[0].name), label="Workloads (input x output x batch)", max_lines=4
                )
                with gr.Row():
                    self.repeats = gr.Number(2, label="Timed repeats", min_width=80)
                    self.chunk = gr.Textbox(label="Prefill chunk", placeholder="by batch", min_width=80)
                with gr.Row():
                    self.bucket = gr.Textbox(label="Bucket size to try", placeholder="none", min_width=80)
                    self.memory = gr.Textbox(label="Budget to fit", placeholder="400MiB", min_width=80)
                self.reuse = gr.Checkbox(label="Also try reusing the cache")
                self.max_batch = gr.Checkbox(label="Find the largest batch that fits the budget")
                view.lay_out_actions("Run bench")
            with gr.Column(min_width=0):
                view.lay_out_results("Bench", _INTRODUCTION)
        preset.change(_shapes, preset, self.workloads, **QUIET)
        choices = {self.repeats, self.chunk, self.bucket, self.memory, self.reuse, self.max_batch}
        view.connect({self.model.control, self.caches, self.workloads, *choices}, self.order)

    def order(self, values: Values) -> Task:
        services, caches = self._services, values[self.caches] or []
        if not caches:
            raise InputError("No cache is chosen. Choose at least one.")
        services.check_limit("caches in a bench", len(caches), limits.BENCH_CACHES)
        chunk, bucket, memory = (
            str(values[box] or "").strip() for box in (self.chunk, self.bucket, self.memory)
        )
        settings = BenchSettings.model_validate(
            {
                "model": self.model.chosen(values),
                "caches": [services.allowed_spec(cache) for cache in caches],
                "workloads": read_workloads(str(values[self.workloads] or "")),
                "repeats": values[self.repeats],
                "chunk": chunk or None,
                "reuse_cache": values[self.reuse],
                "bucket_size": [bucket] if bucket else [],
                "max_batch": values[self.max_batch],
                "memory": parse_size(memory, "memory budget") if memory else None,
                "device": services.device,
                "engine": services.engine,
            }
        )
        return Task(bench, settings if services.local else within_limits(services, settings), long=True)


def lay_out(services: Services) -> None:
    BenchView(services)


def _shapes(preset: str | None) -> str:
    return ", ".join(workload_preset(preset).shapes) if preset else ""


def read_workloads(typed: str) -> list[BenchWorkload]:
    """Set apart by commas, semicolons, lines or spaces."""
    if len(typed) > 32 * MOST_ROWS:
        raise InputError(f"A bench has at most {MOST_ROWS} rows. Give fewer workloads.")
    if re.search(r"\d,0", typed):  # 128x2,048x4 would else read as two workloads
        raise InputError("A comma sets workloads apart. Write numbers without one, such as 2048.")
    parts = re.sub(r" ?([x×*]) ?", r"\1", " ".join(re.split(r"[\s,;]+", typed.lower()))).split()
    if not parts:
        raise InputError("There is no workload. Choose a preset, or write one such as 512x32x2.")
    return [BenchWorkload.parse(part) for part in parts]


def within_limits(services: Services, settings: BenchSettings) -> BenchSettings:
    """A public server's limits. They also end a search for the largest batch."""
    workloads, passes = settings.workloads, settings.repeats + 1
    if settings.max_batch:
        most = max(1, min(limits.BENCH_BATCH, limits.BENCH_HELD // max(each.context for each in workloads)))
        settings = settings.model_copy(update={"batch_limit": most})
        workloads, passes = [each.with_batch(most) for each in workloads], passes + USUAL_PROBES
    lanes = len(settings.caches) * (1 + settings.reuse_cache) * (1 + len(settings.bucket_size))
    held = [each.batch * each.context for each in workloads]
    steps = sum(each.output + each.input // (settings.chunk or each.input) for each in workloads)
    services.check_limit("rows in a bench", lanes * len(workloads), limits.BENCH_ROWS)
    services.check_limit("sequences in a batch", max(each.batch for each in workloads), limits.BENCH_BATCH)
    services.check_limit("tokens in a workload", max(held), limits.BENCH_HELD)
    services.check_limit("tokens in a bucket", max(settings.bucket_size, default=0), limits.PUBLIC_BUCKET)
    services.check_limit("tokens in all passes", lanes * passes * sum(held), limits.BENCH_TOKENS)
    services.check_limit("steps in all passes", lanes * passes * steps, limits.BENCH_STEPS)
    return settings
