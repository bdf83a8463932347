"""Reads Python and never runs it: one analyser, with lint and migrate on it."""
