"""All that the runtime takes from SciPy. It is slow to load, so import this where it is used.

SciPy's modules import each other, and two threads that enter by different ones can fail with a
deadlock. Here the second thread waits for the first.
"""

from scipy.cluster import hierarchy
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.special import bdtr, betaincinv, ndtr

__all__ = ["bdtr", "betaincinv", "connected_components", "coo_array", "hierarchy", "ndtr"]
