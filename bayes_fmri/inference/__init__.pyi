from .comparison import MapComparison as MapComparison
from .comparison import compare_map_mcmc as compare_map_mcmc
from .diagnostics import diagnose as diagnose
