"""Dirichlet-process clustering of domains."""
