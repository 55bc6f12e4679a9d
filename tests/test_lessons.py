import pickle
import shutil

import pytest

from kvlens import presets
from kvlens.engines import EngineStore
from kvlens.errors import InputError
from kvlens.experiments.growth import growth
from kvlens.lessons import files as lessons
from kvlens.lessons.reading import Reading
from kvlens.lessons.report import lesson_report, unmet
from kvlens.lessons.running import recorded_run, runnable_shelf, settings_of
from kvlens.report import markup
from kvlens.report.document import Chart
from kvlens.report.export import FORMATS
from kvlens.runs import ignore
from kvlens.runs.growth import GrowthSettings

SHIPPED = presets.folder()
NAMES = ["growth", "bits", "keys", "speed", "one-token", "deploy"]


def lesson(name):
    return lessons.read_lesson(SHIPPED / "lessons" / f"{name}.toml")


def page_of(lesson, run, prediction=None):
    return markup.body(lesson_report(lesson, run, prediction), "")


def with_lane(run, index, **changes):
    lanes = [lane.model_copy(update=changes) if at == index else lane for at, lane in enumerate(run.lanes)]
    return run.model_copy(update={"lanes": lanes})


@pytest.fixture(scope="module")
def store():
    return EngineStore()


@pytest.fixture
def teachers_folder(tmp_path, monkeypatch):
    shutil.copytree(SHIPPED, tmp_path / "presets", ignore=shutil.ignore_patterns("__pycache__"))
    monkeypatch.setattr(presets, "folder", lambda: tmp_path / "presets")
    return tmp_path / "presets" / "lessons"


def test_the_shelf():
    shelf = runnable_shelf()
    assert shelf.faults == []
    assert [each.name for each in shelf.lessons if each.name in NAMES] == NAMES
    with pytest.raises(InputError, match="Choose one of: growth, bits"):
        shelf.named("nothing")


@pytest.mark.real_model
@pytest.mark.parametrize("each", lessons.shelf().lessons, ids=lambda each: each.name)
def test_a_real_run_bears_out_every_claim_that_is_not_about_speed(each, store):
    experiment, settings = pickle.loads(pickle.dumps((each.kind.experiment, settings_of(each, device="cpu"))))
    *_, run = experiment(settings, store, ignore)
    assert unmet(each, run, timed=False) == []


@pytest.mark.parametrize("name", NAMES)
def test_the_recorded_run_explains_the_whole_lesson(name):
    each = lesson(name)
    run = recorded_run(each)
    assert unmet(each, run) == []
    for number, choice in enumerate(each.choices):
        report = lesson_report(each, run, number)
        assert report.title == ("Your prediction held" if choice.usual else "It turned out otherwise")
    page = page_of(each, run)
    assert not lessons.PLACEHOLDER.search(page)
    assert "Not as usual" not in page
    assert any(isinstance(block, Chart) for block in report.blocks)
    assert all(finding.claims for finding in each.findings)


def test_only_claims_that_rest_on_a_clock_are_left_to_the_benchmark():
    timed = {
        claim
        for each in map(lesson, NAMES)
        for finding in each.findings
        for claim in finding.claims
        if Reading(each, recorded_run(each)).is_timed(claim)
    }
    assert timed == {"stock_speed < 0.9", "packed_over_stock > 1.1", "packed_speed < 1.5"}


def test_a_run_that_contradicts_the_lesson_is_not_explained_away():
    speed = lesson("speed")
    usual = recorded_run(speed)
    rate = 2 * usual.lanes[0].decode_tokens_per_s
    run = with_lane(with_lane(usual, 1, decode_tokens_per_s=rate), 2, decode_tokens_per_s=rate)
    assert "more work to use" in page_of(speed, usual)
    page = page_of(speed, run, prediction=0)
    assert "more work to use" not in page
    assert "stock_speed &lt; 0.9 (stock_speed is 2.0×)" in page
    assert "Your prediction held" in page
    assert "The lesson expects another" in page
    assert unmet(speed, run)
    assert unmet(speed, run, timed=False) == []


def test_a_figure_that_the_run_lacks_bears_out_nothing():
    each = lesson("one-token")
    run = with_lane(recorded_run(each), 1, first_divergence=None)
    page = page_of(each, run, prediction=2)
    assert "None of the choices describes this run" in page
    assert "both caches wrote the same" not in page
    assert "a figure for first" in unmet(each, run)


def test_figures_are_read_from_the_run():
    each = lesson("one-token")
    run = recorded_run(each)
    figures, (reference, lane) = Reading(each, run).values, run.lanes
    first = lane.first_divergence
    assert figures["shared"] + figures["rest_stock"] == lane.text
    assert figures["favourite"] == run.reference_top[first][0][1]
    pairs = list(zip(reference.token_ids, lane.token_ids, strict=True))[first:]
    assert figures["same_after"] == sum(ours == theirs for ours, theirs in pairs) / len(pairs)


def test_a_cache_is_not_taken_for_another_of_its_backend():
    each = lesson("deploy")
    run = recorded_run(each)
    figures, kl = Reading(each, run).values, {row.cache: row.figures.kl_mean.value for row in run.rows}
    assert figures["for_transformers"] == "fp8"
    assert figures["kl_transformers"] == kl["fp8"] != kl["fp8,scales=unit"]


def test_a_stopped_run_is_not_explained():
    each = lesson("bits")
    page = page_of(each, recorded_run(each).model_copy(update={"status": "stopped"}), prediction=1)
    assert "nothing to explain" in page
    assert "prediction" not in page


def test_what_a_model_or_a_teacher_writes_stays_text(teachers_folder):
    text = (teachers_folder / "bits.toml").read_text().replace('"quanto:4" = ', '"<a href=x>" = ')
    (teachers_folder / "bits.toml").write_text(text.replace("A finer ruler", "<script>"))
    each = runnable_shelf().named("bits")
    report = lesson_report(each, with_lane(recorded_run(each), 0, text="<img> {kl_4}"))
    page = markup.body(report, "")
    assert "&lt;img&gt; {kl_4}" in page
    assert "<script>" not in page
    assert "<a " not in str([block.figure for block in report.blocks if isinstance(block, Chart)])


def test_a_teacher_adds_a_lesson_from_notepad(teachers_folder):
    text = (teachers_folder / "keys.toml").read_text(encoding="utf-8").replace("order = 3", "order = 0")
    (teachers_folder / "Mine.toml").write_bytes(text.replace("\n", "\r\n").encode("utf-16"))
    mine = runnable_shelf().lessons[0]
    assert mine == lesson("keys").model_copy(update={"name": "Mine", "order": 0})
    with pytest.raises(InputError, match=r"no recorded run.*--lesson Mine"):
        recorded_run(mine)


def test_the_example_in_the_manual_is_a_lesson(teachers_folder):
    manual = (SHIPPED.parent / "docs" / "learn.md").read_text(encoding="utf-8")
    (teachers_folder / "example.toml").write_text(
        manual.split("```toml\n")[1].split("```")[0], encoding="utf-8"
    )
    assert unmet(runnable_shelf().named("example"), recorded_run(lesson("bits"))) == []


def test_a_recording_of_other_settings_is_not_shown(teachers_folder):
    path = teachers_folder / "keys.toml"
    path.write_text(path.read_text().replace("max_new_tokens = 24", "max_new_tokens = 25"))
    with pytest.raises(InputError, match="no recorded run of its present settings"):
        recorded_run(runnable_shelf().named("keys"))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("schema = 1", "schema = 2", "must begin with `schema = 1`"),
        ("order = 3", "order = ", "is not valid TOML"),
        ("title =", "titel =", "title: Field required"),
        ('experiment = "compare"', 'experiment = "os.system"', "experiment: Input should be"),
        ("usual = true", "", "exactly one of the choices"),
        ('"channel_gain > 5"', "\"__import__('os') > 5\"", "two figures or numbers"),
        ('"channel_gain > 5"', '"1 < 2"', "names no figure"),
        ("{keys_worse}", "{keys_wurse}", "the figure keys_wurse is used"),
        ('of = "kl_keys", over', 'of = "kl_keys()", over', "no path into a run"),
        ("max_new_tokens", "max_tokens", "compare has no setting max_tokens"),
        ("max_new_tokens = 24", "max_new_tokens = 0", "max_new_tokens: Input should be greater"),
        ('caches = ["packed', 'caches = ["pakced', "Did you mean packed"),
        ('prompt_preset = "question"', 'prompt_preset = "none"', "no preset named"),
    ],
)
def test_a_broken_lesson_is_named_and_costs_no_other(teachers_folder, old, new, message):
    text = (teachers_folder / "keys.toml").read_text(encoding="utf-8")
    assert old in text
    (teachers_folder / "mine.toml").write_text(text.replace(old, new, 1), encoding="utf-8")
    shelf = runnable_shelf()
    (fault,) = shelf.faults
    assert "mine.toml" in fault
    assert message in fault
    assert {*NAMES} <= {each.name for each in shelf.lessons}


def test_growth_counts_a_real_batch(tiny_folder):
    settings = GrowthSettings(model=tiny_folder, prompt="x" * 63, caches=["full", "half"], batches=[5, 1])
    store = EngineStore()
    *_, run = growth(settings, store)
    a_conversation = 64 * 2 * 2 * 2 * 32  # tokens, layers, heads, keys and values, channels
    assert [[(point.batch, point.cache_bytes) for point in lane.points] for lane in run.lanes] == [
        [(batch, batch * a_conversation * size) for batch in (1, 5)] for size in (4, 2)
    ]
    assert f"half,5,{10 * a_conversation}" in FORMATS[".csv"](run)
    for change, message in [({"batches": [10**9]}, "will not fit"), ({"caches": ["hqq:4"]}, "flatter")]:
        with pytest.raises(InputError, match=message):
            next(growth(settings.model_copy(update=change), store))
