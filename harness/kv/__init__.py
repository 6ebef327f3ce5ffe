"""The integrated KV allocator."""
