"""`headrace shard`: spread Headrace's collections over a sharded MongoDB cluster."""

from collections.abc import Sequence

import typer

from headrace.cli import common
from headrace.cli.common import ConfigOption, JsonOption
from headrace.store.sharding import ShardPlan, apply_shards, plan_shards

app = typer.Typer(no_args_is_help=True)


@app.command()
def plan(config: ConfigOption = None, json: JsonOption = False) -> None:
    """Show which collections `apply` would shard, and by which key."""
    plans = common.run(plan_shards(common.settings(config)))
    changes = _show(plans, json)
    common.print_note(f"{changes} to shard: run `headrace shard apply`." if changes else "Nothing to change.")


@app.command()
def apply(config: ConfigOption = None, json: JsonOption = False) -> None:
    """Shard the collections that are not yet sharded. Workers that use mongos may keep running."""
    plans = common.run(apply_shards(common.settings(config)))
    common.print_note(f"Sharded {_show(plans, json)} of {len(plans)} collections.")


def _show(plans: Sequence[ShardPlan], json: bool) -> int:
    rows = [
        {"collection": each.collection, "key": each.key, "action": each.action, "shards": len(each.shards)}
        for each in plans
    ]
    common.print_table(rows, json=json)
    return sum(each.action == "shard" for each in plans)
