from .results import Results as Results
from .results import open_results as open_results
