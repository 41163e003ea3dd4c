from .cross_validation import CrossValidation as CrossValidation
from .cross_validation import cross_validate as cross_validate
from .curves import LearningCurve as LearningCurve
from .curves import learning_curve as learning_curve
from .transformers import FisherMedianSelector as FisherMedianSelector
from .transformers import RegionAverager as RegionAverager
from .transformers import TrialNormalizer as TrialNormalizer
from .transformers import VolumeAverager as VolumeAverager
