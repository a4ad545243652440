"""`acmekit tables`."""

import contextlib
import json
import logging
import sys
from collections.abc import Sequence
from typing import Any

import rich.filesize

from acmekit import replay
from acmekit.cli.request import make_parser, read_request
from acmekit.launch.agent import Agent
from acmekit.launch.monitor import logging_to
from acmekit.launch.runner import probe_spaces


def main(arguments: Sequence[str]) -> int:
    parser = make_parser("tables")
    parser.add_argument("--json", action="store_true", help="Print a JSON list with an object for each table.")
    request = read_request(parser, arguments)
    with contextlib.redirect_stdout(sys.stderr), logging_to(logging.StreamHandler()):
        agent = Agent(request.experiment, probe_spaces(request.experiment))
        tables = [replay.describe(table) for table in agent.make_tables()]
    print(
        json.dumps(list(map(_as_json, tables)), indent=1)
        if request.arguments.json
        else "\n\n".join(map(_as_text, tables))
    )
    return 0


def _as_json(table: replay.TableInfo) -> dict[str, Any]:
    ratio = {"samples_per_insert": table.samples_per_insert, "min_diff": table.min_diff, "max_diff": table.max_diff}
    fields = {name: {"shape": shape, "dtype": dtype.name} for name, (shape, dtype) in (table.signature or {}).items()}
    return {
        "name": table.name,
        "sampler": table.sampler,
        "remover": table.remover,
        "max_size": table.max_size,
        "max_times_sampled": table.max_times_sampled,
        "rate_limiter": {
            "kind": table.limiter.partition("(")[0],
            "min_size_to_sample": table.min_size,
            **(ratio if table.has_ratio else {}),
        },
        "signature": fields or None,
        "item_bytes": table.item_bytes,
        "bytes_when_full": table.bytes_when_full,
    }


def _as_text(table: replay.TableInfo) -> str:
    lines = [
        table.name,
        f"  sampler    {table.sampler}"
        + f", at most {table.max_times_sampled} times an item" * bool(table.max_times_sampled),
        f"  remover    {table.remover}, beyond {table.max_size:,} items",
        f"  limiter    {table.limiter}",
        f"  memory     about {rich.filesize.decimal(table.bytes_when_full)} when full, before compression",
        "  signature" + ("" if table.signature else "  that of its first item"),
    ]
    return "\n".join(
        lines + [f"    {name}  {dtype}{list(shape)}" for name, (shape, dtype) in (table.signature or {}).items()]
    )
