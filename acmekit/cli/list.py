"""`acmekit list`."""

import inspect
import json
from collections.abc import Sequence
from typing import Any

from acmekit.builders import registry
from acmekit.cli.parser import Parser
from acmekit.cli.request import presets_of
from acmekit.errors import UsageError


def main(arguments: Sequence[str]) -> int:
    parser = Parser("list")
    parser.add_argument("--json", action="store_true", help="Print a JSON list with an object for each agent.")
    parsed, _ = parser.parse(arguments)
    agents = [_describe(name, reference) for name, reference in sorted(registry.registered().items())]
    print(json.dumps(agents, indent=1) if parsed.json else "\n".join(map(_as_text, agents)))
    return 0


def _describe(name: str, reference: str) -> dict[str, Any]:
    try:
        cls = registry.find(name)
        presets = [pattern for _, pattern, _ in presets_of(cls)]
    except UsageError as error:
        return {"name": name, "reference": reference, "error": str(error).splitlines()[0]}
    summary = (vars(cls).get("__doc__") or getattr(inspect.getmodule(cls), "__doc__", "") or "").strip()
    actions = list(getattr(cls, "action_kinds", None) or ())
    return {
        "name": name,
        "reference": reference,
        "summary": summary.split("\n")[0],
        "actions": actions,
        "presets": presets,
    }


def _as_text(agent: dict[str, Any]) -> str:
    if "error" in agent:
        return f"{agent['name']:8} BROKEN ({agent['reference']}): {agent['error']}"
    actions, presets = ", ".join(agent["actions"]) or "any", ", ".join(agent["presets"]) or "none"
    return f"{agent['name']:8} {agent['summary']}\n{'':8} actions: {actions}\n{'':8} presets: {presets}"
