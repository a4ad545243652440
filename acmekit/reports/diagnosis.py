"""What a run is doing, from the files that it keeps. Reading them cannot disturb it."""

import platform
import statistics
import time
from typing import Any

from acmekit.launch import pace
from acmekit.launch.nodes.host import find_process
from acmekit.runs import RunDirectory

_SILENCE_SECONDS = 30.0
# A side that waits for less than this share of its time is not being held up.
_WAITING_SHARE = 0.25


def describe(directory: RunDirectory) -> dict[str, Any]:
    config, status, summary = directory.config(), directory.read("status"), directory.read("summary")
    quiet = time.time() - status.get("time", time.time())
    state = summary.get("status") or _live_state(directory, status, quiet)
    spent = status.get("seconds_spent", {})
    total = sum(seconds for activity, seconds in spent.items() if activity != "starting")
    view = {
        "state": state,
        "error": summary.get("error"),
        "agent": config["builder"]["name"],
        "launcher": config["options"]["launcher"],
        "replay": config["options"]["replay"],
        "pack_replay": config["options"]["pack_replay"],
        "steps": config["steps"],
        **{name: (summary or status).get(name, 0) for name in ("actor_steps", "learner_steps", "train_seconds")},
        **{name: status.get(name) for name in ("episode_return", "eval_return")},
        "time_shares": {name: seconds / total for name, seconds in spent.items() if total and name != "starting"},
        "tables": {name: _table(counts, status, name) for name, counts in status.get("tables", {}).items()},
    }
    view["nodes"] = _nodes(directory, status, view)
    bottleneck, advice = _verdict(view, status, quiet)
    return view | {"bottleneck": bottleneck, "verdict": advice}


def _live_state(directory: RunDirectory, status: dict[str, Any], quiet: float) -> str:
    owner = directory.read("nodes/owner")
    if owner.get("host", platform.node()) == platform.node() and not find_process(owner):
        return "killed"
    return "starting" if not status else "silent" if quiet > _SILENCE_SECONDS else "running"


def _table(counts: dict[str, int], status: dict[str, Any], name: str) -> dict[str, Any]:
    limiter = status.get("limiters", {}).get(name, {})
    beyond = counts["inserts"] - limiter.get("min_size", 0)
    return counts | limiter | {"measured_samples_per_insert": counts["samples"] / beyond if beyond > 0 else None}


def _nodes(directory: RunDirectory, status: dict[str, Any], view: dict[str, Any]) -> dict[str, dict[str, Any]]:
    is_live, seconds = view["state"] in ("starting", "running", "silent"), max(view["train_seconds"], 1e-9)
    steps = status.get("recent_steps_per_second", 0.0) if is_live else view["actor_steps"] / seconds
    updates = status.get("recent_updates_per_second", 0.0) if is_live else view["learner_steps"] / seconds
    learner = {"state": status.get("doing", "starting"), "updates_per_second": updates}
    if view["launcher"] == "single":
        nodes = {"process": learner | {"steps_per_second": steps}}
    else:
        nodes = {"learner": learner | {"waiting_share": view["time_shares"].get(pace.WAITING, 0.0)}}
        nodes |= {name: dict(actor) for name, actor in status.get("actors", {}).items()}
    for path in sorted(directory.path.glob("nodes/*.json")) if is_live else ():
        if path.stem != "owner" and "pid" in (who := directory.read(f"nodes/{path.stem}")):
            node = nodes.setdefault(path.stem, {"state": "running"})
            if directory.read("nodes/owner").get("host") == platform.node() and not find_process(who):
                node["state"] = "not running"
    nodes.pop("launch", None)
    return nodes if is_live else {name: node | {"state": "ended"} for name, node in nodes.items()}


def _verdict(view: dict[str, Any], status: dict[str, Any], quiet: float) -> tuple[str | None, str]:
    shares, main = view["time_shares"], next(iter(view["tables"].values()), None)
    if view["state"] == "killed":
        return None, "Its process is gone and wrote no summary. `acmekit resume` continues from its last checkpoint."
    if view["state"] == "silent":
        return None, f"No word for {quiet:,.0f} s, since it was {status.get('doing')}. See logs/run.log."
    if not (main and shares):
        return None, "There are no timings to judge by."
    if not main["samples"] and main["size"] < main.get("min_size", 0):
        return "actors", f"Replay is filling: learning starts at {main['min_size']:,} items (--min-replay-size)."
    if shares.get(pace.EVALUATING, 0) > max(_WAITING_SHARE, *shares.values()) - 1e-9:
        return "evaluation", f"Evaluation takes {shares[pace.EVALUATING]:.0%} of the time. Raise --eval-every."
    learning, waiting = shares.get(pace.LEARNING, 0.0), shares.get(pace.WAITING, 0.0)
    lighter = "Lower --samples-per-insert, --batch-size or --hidden-sizes, or give it a GPU."
    is_plain = view["replay"] == "reverb" and not view["pack_replay"]
    quicker = "Try --pack-replay, or in one process --replay memory." if is_plain else "Store smaller items."
    if view["launcher"] == "single":
        acting = shares.get(pace.ACTING, 0.0)
        if waiting > max(acting, learning):
            return "replay", f"It waits for samples {waiting:.0%} of the time. {quicker}"
        if acting > learning:
            more = ", or use --launcher processes" * (view["replay"] == "reverb")
            return "actors", f"Acting takes {acting:.0%} of the time. Raise --num-envs{more}."
        return "learner", f"Learning takes {learning:.0%} of the time. {lighter}"
    actors = [actor["waiting_share"] for actor in status.get("actors", {}).values()]
    held = statistics.fmean(actors) if actors else 0.0
    if waiting > _WAITING_SHARE < held:
        return "replay", f"The learner waits {waiting:.0%} of the time and the actors {held:.0%}. {quicker}"
    if waiting > _WAITING_SHARE:
        return "actors", f"The learner waits {waiting:.0%} of the time. Raise --num-actors or --num-envs."
    if held > _WAITING_SHARE:
        return "learner", f"The actors wait {held:.0%} of the time, so more would not help. {lighter}"
    return None, "Neither side waits much for the other."
