from .factors.estimators import SparseFactorClassifier as SparseFactorClassifier
from .factors.estimators import SparseFactorRegressor as SparseFactorRegressor
from .gnb import HierarchicalGNB as HierarchicalGNB
from .hierarchy.prior import FixedPrior as FixedPrior
from .hierarchy.statistics import CellStatistics as CellStatistics
from .lda.estimator import HierarchicalLDA as HierarchicalLDA
from .mixture.estimator import DomainMixture as DomainMixture
from .normal import HierarchicalNormal as HierarchicalNormal
