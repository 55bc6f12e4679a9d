"""Lessons: their files, what they run, and what they say of a run."""
