# For your own transformer.
monitor:
  score: attention_entropy
