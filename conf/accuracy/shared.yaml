# The same shots before every question, so that the prefix cache serves most of each prompt.
shared_shots: true
min_tokens: 1
