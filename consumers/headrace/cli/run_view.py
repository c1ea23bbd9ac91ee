"""Runs, as text for a terminal."""

import json
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime

from headrace.cli.common import format_table, print_object
from headrace.cli.operating import age, fields, when
from headrace.client.description import RunDescription
from headrace.client.run_detail import RunDetail
from headrace.client.timeline import Span
from headrace.model.runs import Failure

_BAR = 24
_CHARACTERS_SHOWN = 500


def summary(run: RunDescription) -> dict[str, object]:
    return {
        "workspace": run.workspace,
        "run_id": run.run_id,
        "workflow": run.workflow,
        "status": run.status,
        "created": when(run.created),
        "took": age((run.ended - run.created).total_seconds()) if run.created and run.ended else None,
        "detail": _short(_failure(run.error) if run.error else run.waiting_for or run.phase),
    }


def print_detail(detail: RunDetail) -> None:
    run = detail.run
    shown = {name: when(value) if isinstance(value, datetime) else value for name, value in fields(run).items()}
    shown["error"] = run.error and _failure(run.error)
    for name, value in (("input", detail.input), ("result", detail.result)):
        shown[name] = None if value is None else _short(json.dumps(value, ensure_ascii=False))
    print_object({name.replace("_", " "): value for name, value in shown.items() if value is not None})
    _section("Timeline (its last part)" if detail.truncated else "Timeline", _timeline(detail.timeline))
    failures = [
        {"call": span.call, "attempt": each.attempt, "at": when(each.ended), "error": _short(_failure(each.error))}
        for span in detail.timeline
        for each in span.failures
    ]
    _section("Failures", failures)
    _section("Children", [summary(child) for child in detail.children])
    _section("Unread mail (the first)" if detail.more_unread else "Unread mail", [fields(e) for e in detail.unread])


def _timeline(spans: Sequence[Span]) -> list[dict[str, object]]:
    now = datetime.now(UTC)
    times = [((span.started or now).timestamp(), (span.ended or now).timestamp()) for span in spans]
    first = min((start for start, _ in times), default=0)
    scale = (_BAR - 1) / max(max((end for _, end in times), default=0) - first, 0.001)
    return [
        {
            "kind": span.kind,
            "name": span.name,
            "status": f"{span.status} until {when(span.until)}" if span.until else span.status,
            "attempts": span.attempts if span.kind == "step" else None,
            "start": f"+{age(start - first)}",
            "took": age(max(end - start, 0)) if span.call else None,
            "": "|" + (" " * min(int((start - first) * scale), _BAR - 1) + "=" * max(1, round((end - start) * scale))),
        }
        for span, (start, end) in zip(spans, times, strict=True)
    ]


def _section(title: str, rows: Sequence[Mapping[str, object]]) -> None:
    if rows:
        print(f"\n{title}\n{format_table(rows, list(rows[0]))}")


def _failure(error: Failure) -> str:
    return f"{error.code}: {error.message}"


def _short(text: str | None) -> str | None:
    if text is None or len(text) <= _CHARACTERS_SHOWN:
        return text
    return f"{text[:_CHARACTERS_SHOWN]}... (--json has it all)"
