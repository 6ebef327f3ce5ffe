"""Lists every edit by its name."""

from benchmarks.edits import caches, clients, deployment, drafts, graphs, offloading

MODULES = (graphs, offloading, deployment, drafts, caches, clients)
EDITS = {edit.name: edit for module in MODULES for edit in module.EDITS}
