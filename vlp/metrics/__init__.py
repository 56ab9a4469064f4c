"""Scores for captions and answers, in plain Python and NumPy."""
