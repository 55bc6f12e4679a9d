"""The app's pieces, without a browser or a model."""

import asyncio
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import gradio as gr
import pytest

from components.compare import lane_controls, views
from components.compare.tab import CompareTab
from components.shell import links, notices
from components.shell.host import is_local
from components.shell.services import Services
from components.shell.streaming import Feed
from kvlens import presets
from kvlens.caches import BACKENDS, parse_spec
from kvlens.errors import InputError
from kvlens.runner import Runner
from kvlens.runs import Progress
from tests.sample_run import HOSTILE, hostile_run, sample_lane, sample_run


class Page:
    """A form, with the values that a browser would send for it."""

    def __init__(self, local=True):
        with gr.Blocks(analytics_enabled=False):
            self.form = CompareTab(Services(local=local)).services.page
        self.values = {control: control.value for control in self.form.inputs}

    def order(self, changes=()):
        """Controls are named by their labels; where lanes share a label, the first that is shown."""
        for label, value in dict(changes).items():
            fitting = [control for control in self.values if control.label == label and control.visible]
            self.values[min(fitting, key=lambda control: control._id)] = value
        return self.form.order(self.values)


def test_the_controls_start_as_the_recorded_run():
    recorded = json.loads(presets.recorded_run_path().read_text(encoding="utf-8"))
    settings = Page().order().settings
    assert settings.caches == [lane["cache"] for lane in recorded["lanes"][1:]]
    assert settings.max_new_tokens == recorded["settings"]["max_new_tokens"]


def test_advanced_controls_reach_the_spec():
    changes = {"Group": " 32 ", "Value bits": "4", "More options for lane 2": "rotate=off,"}
    assert Page().order(changes).settings.caches == [
        str(parse_spec("quanto:2,group=32")),
        str(parse_spec("packed:k2v4,rotate=off")),
    ]


def test_every_backend_and_width_on_offer_makes_a_spec():
    page = Page()
    assert {"half", "quanto", "hqq", "fp8"} <= set(lane_controls.offered_backends())
    for name in lane_controls.offered_backends():
        for bits in BACKENDS[name].widths:
            order = page.order({"Lane 3 backend": name, "Lane 3 bits": bits})
            assert order.settings.caches[2] == str(parse_spec(f"{name}:{bits}"))


def test_a_missing_backend_is_explained_and_the_rest_works(monkeypatch):
    reasons = lane_controls._reasons() | {"quanto": "Install optimum-quanto."}
    monkeypatch.setattr(lane_controls, "_reasons", lambda: reasons)
    assert "<s>quanto</s> Install optimum-quanto." in lane_controls.unavailable_backends()
    assert Page().order().settings.caches == ["packed:2"]


def test_an_answer_is_checked_only_for_the_unedited_preset():
    recall = presets.prompt("recall")
    assert Page().order({"Prompt text": recall.text}).settings.expected_answer == recall.answer
    assert Page().order({"Prompt text": recall.text + " Or not?"}).settings.expected_answer is None


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"Prompt text": " \n"}, "prompt is empty"),
        ({"Prompt text": "a" * 1_000_001}, "shorter"),
        ({"Model": ""}, "No model"),
        ({"Seed": -1}, "seed"),
        ({"Group": "many"}, "group"),
        ({"Lane 1 backend": "none", "Lane 2 backend": "none"}, "nothing to compare"),
    ],
)
def test_bad_input_is_refused_before_a_job_starts(changes, message):
    with pytest.raises(InputError, match=message):
        Page().order(changes)


@pytest.mark.parametrize(
    "changes",
    [
        {"Model": "someone/else"},
        {"Lane 1 backend": "fp8", "Lane 1 bits": 8, "More options for lane 1": "scales=mine.json"},
    ],
)
def test_only_a_local_visitor_names_models_and_files(changes):
    assert Page(local=True).order(changes) != Page().order()
    with pytest.raises(InputError, match="locally"):
        Page(local=False).order(changes)


def test_only_loopback_outside_a_space_is_local(monkeypatch):
    monkeypatch.delenv("SPACE_ID", raising=False)
    assert all(map(is_local, ["127.0.0.1", "localhost", "[::1]"]))
    assert not any(map(is_local, ["0.0.0.0", "::", "my-laptop"]))
    monkeypatch.setenv("SPACE_ID", "someone/kv-lens")
    assert not is_local("127.0.0.1")


def test_leaving_the_page_stops_its_job():
    release = threading.Event()

    def experiment(watch):
        release.wait(30)
        yield sample_run()

    async def visit(events):
        assert '"finished": false' in await anext(events)
        await events.aclose()

    job = Runner().submit(experiment)
    # On a thread of its own, since Playwright may hold this one's event loop.
    with ThreadPoolExecutor(1) as pool:
        pool.submit(asyncio.run, visit(Feed(job, lambda state: {"notice": "Waiting"}).events())).result()
    release.set()
    assert (job.state.finished, job.state.run) == (True, None)


@pytest.mark.parametrize(
    "view",
    [
        views.columns,
        views.verdict_row,
        views.shaded,
        views.stats,
        views.snippets,
        lambda run: views.caption(run, HOSTILE),
        lambda run: views.token_detail(run, 1, 1),
        lambda run: notices.error(HOSTILE),
        lambda run: notices.note(HOSTILE),
        lambda run: notices.progress(Progress(HOSTILE, 0.5)),
    ],
)
def test_a_runs_strings_stay_text(view):
    markup = view(hostile_run())
    assert "&lt;img" in markup
    assert "<img" not in markup
    assert "script>" not in markup


def test_a_column_marks_the_first_different_token_and_owns_its_failure():
    markup = views.columns(sample_run(sample_lane(first_divergence=2), sample_lane(error="NaN at token 3")))
    reference, parted, failed = markup.split("<section")[1:]
    assert "<mark" not in reference
    assert "Bees keep</span> <mark>warm</mark>." in parted
    assert "NaN at token 3" in failed
    assert "NaN" not in reference + parted


@pytest.mark.parametrize(("position", "index"), [(0, 1), (2, 1), (1, 4), (1, -1), ("1", 1), (None, None)])
def test_a_click_on_no_token_shows_the_hint(position, index):
    assert views.token_detail(sample_run(), position, index) == views.token_hint()


def test_a_links_values_must_suit_their_controls():
    with gr.Blocks():
        head, count = gr.Slider(0, 8, 0, label="Head"), gr.Slider(1, 4, 2, label="How many")
        kinds = gr.CheckboxGroup([2, 4], label="Bits")
    linking = links.by_label({head, count, kinds}, open_ended=[head])
    assert linking.describe({head: 12, count: 2, kinds: [4]}) == {"head": 12, "bits": [4]}
    filled = linking.fill({"head": ["12"], "bits": ["4"]})
    assert filled == {head: gr.update(value=12, maximum=12), count: 2, kinds: [4]}
    for query in ({"how-many": ["5"]}, {"how-many": ["nan"]}, {"head": ["-1"]}, {"bits": ["3"]}):
        with pytest.raises(InputError):
            linking.fill(query)
