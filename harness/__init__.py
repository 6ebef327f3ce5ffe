"""Accuracy-regression benchmarking for vLLM's paged KV cache. Python callers import `kvharness`."""

import sys

from harness.compat.finder import OldPaths

sys.meta_path.insert(0, OldPaths)
