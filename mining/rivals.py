"""The three methods that Atluri (2014, section 4.5) sets against TS-Apriori."""

import numpy as np
import pandas as pd
from mlxtend.frequent_patterns import fpmax
from scipy import stats
from sklearn.cluster import KMeans


def clusters(values, k):
    """k-means on z-scored series, for which distance falls as correlation rises."""
    labels = KMeans(k, n_init=1, random_state=0).fit_predict(stats.zscore(values).T)
    return labels == np.arange(k)[:, None]


def maximal_itemsets(transactions, min_support):
    """Apriori's maximal itemsets of two or more regions; FP-Max finds the same ones sooner."""
    found = fpmax(pd.DataFrame(transactions), min(1, (min_support - 0.5) / len(transactions)))
    return [tuple(sorted(items)) for items in found["itemsets"] if len(items) > 1]


def kmeans_groups(values, k):
    return [tuple(np.flatnonzero(row)) for row in clusters(values, k) if row.sum() > 1]


def thresholded_groups(values, quantile, min_support):
    return maximal_itemsets(values > np.quantile(values, quantile), min_support)


def window_clusters(series, k, window, step):
    """A transaction for each cluster of each window."""
    parts = (x[at : at + window] for x in series for at in range(0, len(x) - window + 1, step))
    return np.vstack([clusters(part, k) for part in parts])
