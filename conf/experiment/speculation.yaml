# @package _global_
# ngram speculation with and without prefix caching, on each backend.
name: speculation
dataset: gsm8k
hydra:
  sweeper:
    params:
      block_size: auto
      padding: none
      speculation: ngram
      prefix_caching: off,on
