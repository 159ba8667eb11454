monitor:
  score: boundary_distance
