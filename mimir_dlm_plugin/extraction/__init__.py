"""What to extract from a text, and the built-in extraction methods."""

from mimir_dlm_plugin.core.hooks import Register, hookimpl
from mimir_dlm_plugin.extraction.exposure import Exposure
from mimir_dlm_plugin.extraction.greedy import Greedy
from mimir_dlm_plugin.extraction.sampling import Sampling


@hookimpl
def register_extraction_methods(register: Register) -> None:
    for method_class in (Greedy, Sampling, Exposure):
        register(method_class)
