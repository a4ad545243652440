"""`acmekit status`."""

import json
import sys
import time
from collections.abc import Sequence
from typing import Any

from acmekit.cli.parser import Parser
from acmekit.launch.status import describe
from acmekit.runs import RunDirectory

_WATCH_SECONDS = 2.0
_CLEAR_SCREEN = "\x1b[H\x1b[J"


def main(arguments: Sequence[str]) -> int:
    parser = Parser("status")
    parser.add_argument("directory", metavar="DIR")
    parser.add_argument("--watch", action="store_true", help="Repeat every two seconds, until the run ends.")
    parser.add_argument("--json", action="store_true", help="Print one JSON object on a line.")
    parsed, _ = parser.parse(arguments)
    while True:
        view = describe(RunDirectory(parsed.directory))
        redraws = parsed.watch and sys.stdout.isatty()
        print(json.dumps(view) if parsed.json else _CLEAR_SCREEN * redraws + _as_text(view), flush=True)
        if not (parsed.watch and view["state"] in ("starting", "running", "silent")):
            return 0
        time.sleep(_WATCH_SECONDS)


def _as_text(view: dict[str, Any]) -> str:
    lines = [
        f"{view['agent']} is {view['state']} (launcher {view['launcher']}, replay {view['replay']}): "
        f"{view['actor_steps']:,} of {view['steps']:,} steps and {view['learner_steps']:,} updates "
        f"in {view['train_seconds']:,.0f} s",
        *([f"error: {view['error'].splitlines()[0]}"] if view["error"] else []),
        *([f"evaluation return {view['eval_return']:,.2f}"] if view["eval_return"] is not None else []),
        "",
    ]
    figures = {
        "steps_per_second": "{:,.0f} steps/s",
        "updates_per_second": "{:,.0f} updates/s",
        "waiting_share": "waits {:.0%}",
    }
    for name, node in view["nodes"].items():
        shown = [pattern.format(node[key]) for key, pattern in figures.items() if key in node]
        lines.append(f"{name:10} {', '.join([node['state'], *shown])}")
    for name, table in view["tables"].items():
        lines += ["", f"table {name}: {_table_text(table, view['replay'])}"]
    return "\n".join([*lines, "", f"bottleneck: {view['bottleneck'] or 'none found'}. {view['verdict']}"])


def _table_text(table: dict[str, Any], engine: str) -> str:
    text = f"{table['size']:,} items" + (f" of {table['max_size']:,}" if "max_size" in table else "")
    if (measured := table["measured_samples_per_insert"]) is not None:
        declared = table.get("samples_per_insert")
        text += f", {measured:,.2f} samples per insert" + (f" (declared {declared:g})" if declared else "")
    if engine == "reverb" and "inserts_waited" in table:
        text += (
            f"\n  inserts have waited {table['inserts_waited']:,.1f} s, and samples {table['samples_waited']:,.1f} s"
        )
    return text
