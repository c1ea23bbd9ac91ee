"""Tables and a chart from result files. Figures from a later file replace the first file's, and are marked."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from benchmarks.workloads import HEADLINE, WORKLOADS

RERUN = "†"
_NOT_PEERS = ("headrace", "headrace-def", "bare")

Data = dict[str, Any]


def load(paths: Sequence[Path]) -> Data:
    """Merge the files. Every cell gets the `run` that measured it."""
    files: list[Data] = [json.loads(path.read_text()) for path in paths]
    engines: Data = {}
    for file in files:
        for name, record in file["engines"].items():
            cells = {load: {**cell, "run": file["run"]} for load, cell in record["workloads"].items()}
            engines[name] = {**record, "workloads": engines.get(name, {}).get("workloads", {}) | cells}
    return {**files[0], "engines": engines, "reruns": [file["run"] for file in files[1:]]}


def _cells(data: Data, workload: str, figure: str) -> dict[str, Data]:
    found = {name: record["workloads"].get(workload, {}) for name, record in data["engines"].items()}
    return {name: cell for name, cell in found.items() if figure in cell}


def _rate(cell: Data, figure: str = "end_to_end") -> float:
    return float(cell[figure]["runs_per_second"])


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _ratio(ours: Data | None, theirs: Data | None) -> str:
    if not ours or not theirs:
        return ""
    return _number(_rate(ours) / _rate(theirs)) + (RERUN if ours["run"] != theirs["run"] else "")


def _label(data: Data, name: str, cell: Data) -> str:
    return str(data["engines"][name]["label"]) + (RERUN if cell["run"] != data["run"] else "")


def _table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return f"### {title}\n\n" + "".join(f"| {' | '.join(line)} |\n" for line in lines)


def _in_depth(data: Data, workload: str) -> str:
    cells = _cells(data, workload, "end_to_end")
    rows = []
    for name, cell in cells.items():
        rates = [sample["runs_per_second"] for sample in cell["end_to_end"]["samples"]]
        single = cell.get("latency")
        rows.append(
            [
                _label(data, name, cell),
                f"{_number(_rate(cell))} ({_number(min(rates))} to {_number(max(rates))})",
                _ratio(cells.get("headrace"), cell),
                _number(_rate(cell, "backlog")) if "backlog" in cell else "",
                f"{single['p50_ms']:.1f} / {single['p99_ms']:.1f} ({single['runs']})" if single else "",
                ", ".join(f"{part} {used:.3g}" for part, used in cell["end_to_end"]["cpu_ms_per_run"].items()),
            ]
        )
    header = [
        "Engine",
        "Runs/s (range)",
        "Headrace ÷ this",
        "Backlog, runs/s",
        "Alone, p50 / p99 ms (runs)",
        "CPU ms per run",
    ]
    return _table(f"`{workload}`", header, rows)


def _overview(data: Data) -> str:
    rows = []
    for workload in WORKLOADS:
        if cells := _cells(data, workload, "end_to_end"):
            texts = {name: _number(_rate(cell)) + RERUN * (cell["run"] != data["run"]) for name, cell in cells.items()}
            best = max((cell for name, cell in cells.items() if name not in _NOT_PEERS), key=_rate, default=None)
            rows.append(
                [
                    f"`{workload}`",
                    *(texts.get(name, "") for name in data["engines"]),
                    _ratio(cells.get("headrace"), best),
                ]
            )
    labels = [record["label"] for record in data["engines"].values()]
    return _table("Runs a second, first start to last result", ["Workload", *labels, "Headrace ÷ best peer"], rows)


def markdown(data: Data) -> str:
    machine = data["machine"]
    parts = [
        f"Measured {data['run']} on {machine['system']} with {machine['cores']} cores and {machine['memory_gib']} GiB,"
        f" Python {machine['python']}. Medians of {data['repeats']} samples.\n",
        *(_in_depth(data, workload) for workload in WORKLOADS if _cells(data, workload, "latency")),
        _overview(data),
    ]
    if data["reruns"]:
        parts.append(f"{RERUN} From a separate run ({', '.join(data['reruns'])}), so not a side-by-side figure.\n")
    for record in data["engines"].values():
        for what, part in {"start": record, **record["workloads"]}.items():
            if "error" in part:
                parts.append(f"Failed: {record['label']}, {what}: {part['error'].splitlines()[0]}\n")
    return "\n".join(parts)


def chart(data: Data, stem: Path) -> None:
    """Write the headline's rates as SVG and PNG, if it was measured."""
    from matplotlib.figure import Figure

    cells = sorted(_cells(data, HEADLINE, "end_to_end").items(), key=lambda item: _rate(item[1]))
    if not cells:
        return
    figure = Figure(figsize=(8, 1.3 + 0.4 * len(cells)), layout="constrained")
    axes = figure.subplots()
    labels, rates = [_label(data, name, cell) for name, cell in cells], [_rate(cell) for _, cell in cells]
    bars = axes.barh(
        labels, rates, color=["#1f6feb" if name.startswith("headrace") else "#9aa4af" for name, _ in cells]
    )
    axes.bar_label(bars, [_number(rate) for rate in rates], padding=4)
    axes.margins(x=0.1)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_title(f"Three durable steps, everything on {data['machine']['cores']} cores", loc="left")
    note = f" ({RERUN} from a separate run)" if any(label.endswith(RERUN) for label in labels) else ""
    axes.set_xlabel(f"Runs a second, first start to last result{note}")
    for suffix in (".svg", ".png"):
        figure.savefig(stem.with_suffix(suffix), dpi=150)
