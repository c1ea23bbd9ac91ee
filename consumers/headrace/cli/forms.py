"""`headrace forms`."""

import sys
from typing import Annotated

import typer

from headrace.cli.common import ConfigOption, JsonOption, print_json, print_note, print_table
from headrace.cli.operating import LimitOption, WorkspaceOption, fields, first_items, group, session, when
from headrace.client.forms import AsyncForms, FormInfo, read_page
from headrace.client.hook_payloads import exact_json
from headrace.model.messages import DEFAULT_WORKSPACE
from headrace.operations.bulk_start import parse_json

app = group()


@app.command("list")
def list_forms(
    workspace: WorkspaceOption = DEFAULT_WORKSPACE,
    assignee: Annotated[str | None, typer.Option(metavar="NAME", help="Only those assigned to exactly this.")] = None,
    run: Annotated[str | None, typer.Option("--run", metavar="RUN", help="Only this run's.")] = None,
    limit: LimitOption = 50,
    json: JsonOption = False,
    config: ConfigOption = None,
) -> None:
    """List a workspace's open forms, oldest first, with their links."""
    with session(config) as on:
        forms = on.call(first_items(lambda *page: read_page(on.connection, workspace, assignee, run, *page), limit))
    if json:
        print_json(list(map(fields, forms)))
    else:
        print_table(map(_row, forms), empty=f"The workspace {workspace} has no such form open")


@app.command()
def answer(
    form: Annotated[str, typer.Argument(metavar="FORM", help="The form's id or link; - reads it from stdin.")],
    answers: Annotated[str, typer.Argument(metavar="[JSON]", help="A map of its fields to their values.")] = "{}",
    workspace: WorkspaceOption = DEFAULT_WORKSPACE,
    config: ConfigOption = None,
) -> None:
    """Answer a form. Only its first answer counts."""
    given = exact_json(bytes(parse_json(answers, "the answers")))
    form = (sys.stdin.readline() if form == "-" else form).strip()
    with session(config) as on:
        on.call(AsyncForms(on.connection).answer(form, given, workspace=workspace))
    print_note("The answer is stored.")


def _row(form: FormInfo) -> dict[str, object]:
    return {
        "id": form.id,
        "run": form.run_id,
        "title": form.title[:60],
        "assignee": form.assignee,
        "fields": ", ".join(form.fields)[:60],
        "expires": when(form.expires),
        "url": form.url,
    }
