"""Runs as curves, tables and one HTML page."""

from acmekit.reports.groups import Estimate, Group, estimate, find_runs, group_runs
from acmekit.reports.page import report

__all__ = ["Estimate", "Group", "estimate", "find_runs", "group_runs", "report"]
