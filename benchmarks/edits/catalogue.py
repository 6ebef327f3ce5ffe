"""Lists every edit by its name."""

from benchmarks.edits import caches, deployment, graphs, offloading

EDITS = {edit.name: edit for module in (graphs, offloading, deployment, caches) for edit in module.EDITS}
