"""What the hierarchical models share: cell statistics, the effects design and their fits."""
