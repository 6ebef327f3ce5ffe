"""One function per command. `kvharness` offers them to Python callers, and cli/ calls the same ones.

Each checks its arguments before it imports anything slow, so that a typo is refused at once.
"""
