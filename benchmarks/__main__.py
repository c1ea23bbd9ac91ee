"""With no command: Headrace beside the plain pattern and the bare protocol, then every scenario."""

import argparse
import os
import signal
import subprocess
import sys
from pathlib import Path

import uvloop

from benchmarks import report, scenarios, tools, workloads
from benchmarks.compare import Plan, compare
from benchmarks.engines import ENGINES
from benchmarks.processes import BenchmarkError
from benchmarks.results import DIRECTORY, Results
from benchmarks.services import SHARED_VARIABLE


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--output", type=Path, default=DIRECTORY, help="the directory for results")
    parser.add_argument("--use-running-stack", action="store_true", help="the servers named in the environment")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")
    own = [name for name, entry in ENGINES.items() if entry.on_kafka]
    for name, summary, engines, patterns in (
        ("headline", "Headrace, the plain pattern and the bare protocol on three steps", own, [workloads.HEADLINE]),
        ("peers", "every engine on every workload; installs the peers", list(ENGINES), ["*"]),
    ):
        command = commands.add_parser(name, help=summary)
        command.add_argument("--engines", nargs="+", choices=engines, default=engines)
        command.add_argument("--workloads", nargs="+", default=patterns, help="names, or patterns such as 'race-*'")
        command.add_argument("--repeats", type=int, default=3)
        command.add_argument("--seconds", type=float, default=1.5, help="of a sample; twice that for three steps")
        command.add_argument("--processes", type=int, help="worker processes, in place of each engine's default")
        command.add_argument("--thorough", action="store_true", help="backlog and latency for every workload")
        command.add_argument("--unconfined", action="store_true", help="run Restate without a network namespace")
    command = commands.add_parser("report", help="the tables and chart of a result file, with later reruns marked")
    command.add_argument("files", nargs="+", type=Path)
    for name, module in scenarios.discover().items():
        command = commands.add_parser(name, help=(module.__doc__ or "").partition("\n")[0].replace("%", "%%"))
        if hasattr(module, "add_arguments"):
            module.add_arguments(command)
    return parser


def _publish(files: list[Path], stem: Path, *, with_chart: bool) -> None:
    data = report.load(files)
    stem.parent.mkdir(parents=True, exist_ok=True)
    stem.with_suffix(".md").write_text(report.markdown(data))
    print(f"\n{report.markdown(data)}")
    if with_chart:
        report.chart(data, stem)


def _needs_peers(command: str) -> bool:
    return getattr(scenarios.discover().get(command), "NEEDS_PEERS", False)


def _run_apart(command: str) -> bool:
    """Entering the peers' virtualenv replaces a process, and this one has more commands to run."""
    # In a session of its own, so that Ctrl-C interrupts it once, and it stops its servers.
    with subprocess.Popen(
        [sys.executable, "-m", "benchmarks", *sys.argv[1:], command], start_new_session=True
    ) as child:
        try:
            return child.wait() == 0
        except KeyboardInterrupt:
            child.terminate()
            child.wait()
            raise


def _run(parser: argparse.ArgumentParser, options: argparse.Namespace) -> bool:
    command = options.command
    if command == "report":
        tools.enter_peer_environment()
        _publish(options.files, options.output / "report", with_chart=True)
        return True
    if command not in ("headline", "peers"):
        own = {
            key: value for key, value in vars(options).items() if key not in ("command", "output", "use_running_stack")
        }
        if _needs_peers(command):
            tools.enter_peer_environment()
        scenarios.discover()[command].run(Results(command, options.output), **own)
        return True
    if options.repeats < 1 or not options.seconds > 0 or (options.processes is not None and options.processes < 1):
        parser.error("--repeats, --seconds and --processes must be above zero")
    try:
        chosen = workloads.select(options.workloads)
    except ValueError as error:
        parser.error(str(error))
    if command == "peers":
        tools.enter_peer_environment()
    results = Results(command, options.output)
    plan = Plan(
        options.engines,
        chosen,
        options.repeats,
        options.seconds,
        options.thorough,
        options.processes,
        options.unconfined,
    )
    complete: bool = uvloop.run(compare(plan, results))
    _publish([results.path], results.path, with_chart=command == "peers")
    return complete


def main() -> int:
    parser = _parser()
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that servers are stopped, as on Ctrl-C.
    if options.use_running_stack:
        os.environ[SHARED_VARIABLE] = "1"
    names = [] if options.command else ["headline", *scenarios.discover()]
    status = 0
    for each in [parser.parse_args([*sys.argv[1:], name]) for name in names] or [options]:
        try:
            status |= not (_run_apart(each.command) if names and _needs_peers(each.command) else _run(parser, each))
        except BenchmarkError as error:
            print(f"{each.command}: {error}", file=sys.stderr)
            status = 1
        except KeyboardInterrupt:
            return 130
    return status


if __name__ == "__main__":
    sys.exit(main())
