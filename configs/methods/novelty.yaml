monitor:
  novelty: true
