"""Threads, compiled kernels, progress bars and the estimator base."""
