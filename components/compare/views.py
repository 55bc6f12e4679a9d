"""A comparison as markup. A run may come from anyone's file, so every string in it is escaped."""

import math
import re
from html import escape

from kvlens.experiments.compare import tables, verdicts
from kvlens.experiments.compare.snippet import python_snippet
from kvlens.report.labels import lane_colour, nats, short_spec
from kvlens.runs import Candidate, CompareRun, Divergence, Lane

MAX_COLUMNS = 4  # a run from the command line may have more lanes; they wrap
SHADE_FROM, SHADE_TO = 1e-3, 10.0  # nats; fixed, so that equal shades mean equal KL in every lane and run
_RATIOS = re.compile(r"[\d.]+× (?:smaller|larger)|[\d.]+×|(?:&lt;)?[\d.]+%")


def caption(run: CompareRun, origin: str) -> str:
    """Says where the run on show came from: it is not always the one that the controls describe."""
    written = max(len(lane.token_ids) for lane in run.lanes)
    label = origin or {"running": "Running", "done": "Done", "stopped": "Stopped"}[run.status]
    facts = [run.settings.model.rstrip("/").rpartition("/")[2], f"{run.prompt_tokens:,} prompt tokens"]
    facts.append(f"{written:,} new" + (", then stopped" if origin and run.status != "done" else ""))
    facts.append(run.environment.hardware)
    return (
        f'<p class="caption" data-status="{run.status}"><b>{escape(label)}</b>'
        f"<span>{escape(' · '.join(facts))}</span></p>"
    )


def columns(run: CompareRun) -> str:
    return _grid([_column(run, lane, position) for position, lane in enumerate(run.lanes)])


def verdict_row(run: CompareRun) -> str:
    return _grid([_verdict(run, lane, position) for position, lane in enumerate(run.lanes)])


def shaded(run: CompareRun) -> str:
    """The reference's text once for each lane, coloured more where that lane's twin strayed further."""
    cards = [_shaded_column(run, lane, position) for position, lane in enumerate(run.lanes) if position]
    return _grid(cards, MAX_COLUMNS - 1)  # the token's detail takes the reference's place


def token_hint() -> str:
    return _detail(
        "Where they disagree",
        "<p>Each lane was also fed the reference's text. The stronger a token's colour, the further the "
        "lane's prediction of it was from the reference's.</p>"
        f'<p class="scale"><span>{SHADE_FROM:g}</span><i></i>'
        f"<span>{SHADE_TO:g} nats of KL</span></p><p>An <u>underlined</u> token is one where the lane would "
        "have picked another. <b>Click a token</b> to see what each expected.</p>",
    )


def token_detail(run: CompareRun, position: object, index: object) -> str:
    """Both top-5 distributions at one of the reference's tokens. The browser chose the two numbers."""
    if not (isinstance(position, int) and isinstance(index, int)):
        return token_hint()
    if not (0 < position < len(run.lanes) and 0 <= index < len(run.reference_top)):
        return token_hint()
    lane = run.lanes[position]
    step = next((step for step in lane.divergence if step.index == index), None)
    body = _bars("reference", run.reference_top[index], 0)
    if step:
        body += _bars(short_spec(lane.cache), step.top, position)
        remark = (
            f"KL {nats(step.kl)} nats. They pick {'the same token' if step.agrees else 'different tokens'}."
        )
    elif index == 0:
        remark = "The first token comes from the prefill, which all lanes share."
    else:
        remark = "This lane was not measured here."
    title = f"Token {index + 1}: <code>{_visible(run.lanes[0].pieces[index])}</code>"
    return _detail(title, f'<p>{remark}</p><div class="tops">{body}</div>')


def stats(run: CompareRun) -> str:
    headers, rows = tables.stats_table(run)
    head = "".join(
        f'<th scope="col"><span class="swatch" {_tint(position)}></span> {escape(name)}</th>'
        for position, name in enumerate(headers[1:])
    )
    body = "".join(
        f'<tr><th scope="row">{escape(name)}</th>{"".join(f"<td>{escape(cell)}</td>" for cell in cells)}</tr>'
        for name, *cells in rows
    )
    place = run.environment
    reused = ", reused from the run before" if run.prefill_reused else ""
    footing = (
        f"Measured on {run.created:%Y-%m-%d} on {place.hardware} ({place.device}, {place.threads} threads), "
        f"in {place.dtype}, with the {place.engine} engine. The shared prefill took "
        f"{run.prefill_seconds:.1f} s{reused}. A small model's figures do not carry over to a large one, "
        f"nor these speeds to another engine. {place.engine_note}"
    )
    return (
        f'<div class="card stats"><table><thead><tr><td></td>{head}</tr></thead><tbody>{body}</tbody></table>'
        f'<p class="aside">{escape(footing)}</p></div>'
    )


def snippets(run: CompareRun) -> str:
    return "".join(
        f'<details class="card snippet"><summary><span class="swatch" {_tint(position)}></span> Use '
        f"<code>{escape(short_spec(lane.cache))}</code> in your own Python</summary>"
        f'<div><button type="button">Copy</button><pre><code>{escape(python_snippet(run, lane))}</code></pre>'
        "</div></details>"
        for position, lane in enumerate(run.lanes)
        if position and not lane.error
    )


def _grid(cards: list[str], most: int = MAX_COLUMNS) -> str:
    return f'<div class="lanes" style="--columns:{min(len(cards), most)}">{"".join(cards)}</div>'


def _tint(position: int) -> str:
    return f'style="--lane:{lane_colour(position)}"'


def _heading(lane: Lane, position: int) -> str:
    name = escape(short_spec(lane.cache)) if position else "reference"
    real = f"<b>{lane.bits_per_value:.1f}</b> bits per value · " if lane.bits_per_value else ""
    return f'<header><h3 title="{name}">{name}</h3><span>{real}{lane.nominal_bits:g} nominal</span></header>'


def _column(run: CompareRun, lane: Lane, position: int) -> str:
    split = lane.first_divergence
    if split is None or not 0 <= split < len(lane.pieces):
        text = escape(lane.text)
    else:
        before, first, after = lane.pieces[:split], lane.pieces[split], lane.pieces[split + 1 :]
        shared = f'<span class="shared">{escape("".join(before))}</span>'
        text = shared + _marked(first) + escape("".join(after))
    remarks = [f"<li>{escape(note)}</li>" for note in lane.notes]
    if lane.error:
        remarks.insert(0, f'<li class="failed">Failed: {escape(lane.error)}</li>')
    return (
        f'<section class="card column" {_tint(position)}>{_heading(lane, position)}'
        f'<div class="scroll" tabindex="0"><p class="text" dir="auto">{text}</p></div>'
        f'<ul class="remarks">{"".join(remarks)}</ul>'
        f"<footer>{_footing(run, lane, position)}</footer></section>"
    )


def _marked(token: str) -> str:
    word = token.strip()
    if not word:
        return f"<mark>{_visible(token)}</mark>" + "\n" * token.count("\n")
    space, _, rest = token.partition(word)
    return f"{space}<mark>{escape(word)}</mark>{rest}"


def _footing(run: CompareRun, lane: Lane, position: int) -> str:
    facts = [_parting(run, lane) if position else f"{len(lane.token_ids):,} tokens"]
    if lane.quantized_tokens:  # the exact tokens are why a lane holds more bits than its nominal width
        facts.append(f"{lane.cached_tokens - lane.quantized_tokens:,} of {lane.cached_tokens:,} kept exact")
    footing = "".join(f"<span>{fact}</span>" for fact in facts)
    answer = escape(run.settings.expected_answer or "")
    if lane.answer_found:
        return f'{footing}<b class="answer">✓ says {answer}</b>'
    if lane.answer_found is False and (lane.finished or run.status == "done"):
        return f'{footing}<b class="answer failed">✗ misses {answer}</b>'
    return footing


def _parting(run: CompareRun, lane: Lane) -> str:
    if lane.first_divergence is not None:
        return f"First differs at <mark>token {lane.first_divergence + 1}</mark>"
    if lane.error:
        return ""
    return "The same text" if run.status == "done" else "The same text so far"


def _verdict(run: CompareRun, lane: Lane, position: int) -> str:
    findings = escape(verdicts.findings(run, lane), quote=False)
    if position:
        findings = _RATIOS.sub(r"<b>\g<0></b>", findings)
        asides = [verdicts.caveat(run, lane), verdicts.projection(run, lane)]
    else:
        asides = ["Different is not the same as worse: once two texts part, either may be the better one."]
    name = escape(short_spec(lane.cache)) if position else "reference"
    return (
        f'<section class="card verdict" {_tint(position)}><h3>{name}</h3><p>{findings}</p>'
        + "".join(f'<p class="aside">{escape(aside)}</p>' for aside in asides if aside)
        + "</section>"
    )


def _shaded_column(run: CompareRun, lane: Lane, position: int) -> str:
    steps = {step.index: step for step in lane.divergence}
    tokens = "".join(
        _token(index, piece, steps.get(index)) for index, piece in enumerate(run.lanes[0].pieces)
    )
    return (
        f'<section class="card column" data-lane="{position}" {_tint(position)}>{_heading(lane, position)}'
        f'<div class="scroll" tabindex="0"><p class="text" dir="auto">{tokens}</p></div></section>'
    )


def _token(index: int, piece: str, step: Divergence | None) -> str:
    shade = math.log(max(step.kl, SHADE_FROM) / SHADE_FROM, SHADE_TO / SHADE_FROM) if step else 0.0
    kind = "token miss" if step and not step.agrees else "token"
    text = escape(piece).replace("\n", "↵\n") or "·"  # or there would be nothing to click
    return f'<span class="{kind}" data-index="{index}" style="--shade:{min(shade, 1):.0%}">{text}</span>'


def _bars(name: str, candidates: list[Candidate], position: int) -> str:
    rows = "".join(
        f'<li style="--share:{min(max(probability, 0), 1):.1%}"><code>{_visible(token)}</code>'
        f"<span>{probability:.1%}</span></li>"
        for token, probability in candidates
    )
    return f"<div {_tint(position)}><h4>{escape(name)}</h4><ol>{rows}</ol></div>"


def _detail(title: str, body: str) -> str:
    return f'<section class="card detail"><h3>{title}</h3>{body}</section>'


def _visible(token: str) -> str:
    """One token, with its white space shown. It is empty if it ends the text or is part of a character."""
    return escape(token.translate({32: "␣", 10: "↵", 9: "⇥"})) or "∅"
