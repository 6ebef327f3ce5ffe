"""Each kind of cache is one file here, and one line in registry.py. docs/caches.md says how to add one."""
