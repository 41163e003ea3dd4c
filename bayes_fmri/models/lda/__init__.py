"""Hierarchical means with correlated noise: linear discriminant analysis across domains."""
