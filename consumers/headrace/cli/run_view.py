"""Runs, as text for a terminal."""

import json
import textwrap
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime

from headrace.cli.common import format_table, print_object
from headrace.cli.operating import age, fields, when
from headrace.client.description import RunDescription
from headrace.client.run_detail import RunDetail
from headrace.client.shown import encode_exactly
from headrace.client.timeline import Span
from headrace.model.runs import Failure
from headrace.model.text import visible, visible_lines

_BAR = 24
_CHARACTERS_SHOWN = 500
_VALUE_SHOWN = 80
_TRACEBACKS_SHOWN = 3
_TITLES = {
    "merged": "starts merged into it",
    "retries": "operator retries",
    "origin_step": "forked at",
    "rerun_ids": "forks and restarts",
}


def summary(run: RunDescription) -> dict[str, object]:
    into = run.merged_into and f"into {run.merged_into}"
    return {
        "workspace": run.workspace,
        "run_id": run.run_id,
        "workflow": run.workflow,
        "status": run.status,
        "created": when(run.created),
        "took": age((run.ended - run.created).total_seconds()) if run.created and run.ended else None,
        "detail": _short(_failure(run.error) if run.error else run.waiting_for or run.phase or into),
    }


def print_detail(detail: RunDetail) -> None:
    run = detail.run
    shown = {name: when(value) if isinstance(value, datetime) else value for name, value in fields(run).items()}
    shown |= {
        "attempt": None,
        "retries": run.retries or None,
        "merged": run.merged or None,
        "is_flow": "yes" if run.is_flow else None,
        "error": run.error and _failure(run.error),
        "tags": ", ".join(f"{name}={value}" for name, value in run.tags.items()),
        "awaits_signals": ", ".join(run.awaits_signals),
        "rerun_ids": ", ".join(run.rerun_ids),
        "progress": ", ".join(f"{call} {_value(value, None)}" for call, value in run.progress.items()),
        "cannot be retried": detail.no_retry,
    }
    for name, value in (("input", detail.input), ("result", detail.result)):
        shown[name] = None if value is None else _short(json.dumps(value, ensure_ascii=False))
    titles = _TITLES | {"origin_id": "forked from" if run.origin_step else "restart of"}
    print_object(
        {titles.get(name, name.replace("_", " ")): value for name, value in shown.items() if value not in (None, "")}
    )
    _section("Timeline (its last part)" if detail.truncated else "Timeline", _timeline(detail.timeline))
    failures = [(span, each) for span in detail.timeline for each in span.failures]
    _section(
        "Failed attempts",
        [
            {"call": span.call, "attempt": each.attempt, "at": when(each.ended), "error": _short(_failure(each.error))}
            for span, each in failures
        ],
    )
    _section("Children", [summary(child) for child in detail.children])
    _section(
        "Unread mail (the first)" if detail.more_unread else "Unread mail",
        [{"kind": e.kind, "name": e.name, "id": e.id, "payload": _value(e.payload, e.preview)} for e in detail.unread],
    )
    _print_tracebacks(detail)


def _print_tracebacks(detail: RunDetail) -> None:
    """Each that differs, once. The run's own comes last, and begins with that of the attempt which failed it."""
    last = detail.run.error.traceback if detail.run.error else ""
    titles: dict[str, str] = {}
    for span in detail.timeline:
        titles |= {each.error.traceback: f"attempt {each.attempt} of {span.call}" for each in span.failures}
        titles |= {span.error.traceback: f"the {span.kind} {span.name}"} if span.error else {}
    earlier = [(text, title) for text, title in titles.items() if text not in last][-_TRACEBACKS_SHOWN:]
    for text, title in [*earlier, (last, "the run")]:
        if text:
            print(f"\n{visible(f'Where {title} failed')}\n{textwrap.indent(visible_lines(text), '  ')}")


def _timeline(spans: Sequence[Span]) -> list[dict[str, object]]:
    now = datetime.now(UTC)
    times = [((span.started or now).timestamp(), (span.ended or now).timestamp()) for span in spans]
    own = [pair for span, pair in zip(spans, times, strict=True) if not span.reused]
    first = min((start for start, _ in own), default=0)
    scale = (_BAR - 1) / max(max((end for _, end in own), default=0) - first, 0.001)

    def bar(start: float, end: float) -> str:
        return " " * min(int((start - first) * scale), _BAR - 1) + "=" * max(1, round((end - start) * scale))

    return [
        {
            "kind": span.kind,
            "name": span.name,
            "call": span.call if span.kind in ("step", "child") else None,
            "status": f"{span.status} until {when(span.until)}" if span.until else span.status,
            "attempts": span.attempts if span.kind == "step" else None,
            "start": "reused" if span.reused else f"+{age(start - first)}",
            "took": age(max(end - start, 0)) if span.call or span.kind == "queued" else None,
            "": "|" + ("" if span.reused else bar(start, end)),
            "value": _outcome(span),
        }
        for span, (start, end) in zip(spans, times, strict=True)
    ]


def _outcome(span: Span) -> str | None:
    if span.id is not None:
        payload = _value(span.payload, span.preview) + (f" by {span.by}" if span.by else "")
        return _short(f"{payload} ({_failure(span.error)})") if span.error else payload
    has_result = span.kind in ("step", "child") and span.status == "completed" and not span.detached
    return _value(span.result, span.preview) if has_result else None


def _value(value: object, preview: str | None) -> str:
    text = preview or encode_exactly(value).decode()
    return text if len(text) <= _VALUE_SHOWN else f"{text[:_VALUE_SHOWN]}..."


def _section(title: str, rows: Sequence[Mapping[str, object]]) -> None:
    if rows:
        print(f"\n{title}\n{format_table(rows, list(rows[0]))}")


def _failure(error: Failure) -> str:
    return f"{error.code}: {error.message}"


def _short(text: str | None) -> str | None:
    if text is None or len(text) <= _CHARACTERS_SHOWN:
        return text
    return f"{text[:_CHARACTERS_SHOWN]}... (--json has it all)"
