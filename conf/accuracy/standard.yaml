# lm-eval's own protocol: random shots for each question.
shared_shots: false
min_tokens: 0
max_tokens: null
default_max_tokens: 256
