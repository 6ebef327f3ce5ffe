# Every key and its default is in harness/config/schema.py; docs/configuration.md explains them.
# Later entries win: the platform sets its defaults, which a preset or a chosen group replaces.
defaults:
  - schema
  - _self_
  - platform: ${detected_platform:}
  - experiment: null
  - accuracy: null
  - timing: null
  - launcher: null

accuracy:
  max_tokens: null
probes:
  enabled: null
