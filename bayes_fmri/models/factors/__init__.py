"""Sparse factor regression across domains, which need not share their voxels."""
