"""Lists every edit by its name."""

from benchmarks.edits import caches, deployment, drafts, graphs, offloading

EDITS = {edit.name: edit for module in (graphs, offloading, deployment, drafts, caches) for edit in module.EDITS}
