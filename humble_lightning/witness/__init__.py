"""Finds what a project predicts by watching its own validation or test step.

``trace`` records where each of the step's tensors came from and what was scored. ``finding`` then looks for the plain
call that gives the same prediction from the same weights, and ``source`` words the line to add where there is none.
"""
