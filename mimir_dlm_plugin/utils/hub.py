"""Settings to apply before any download from the Hugging Face Hub."""

import contextlib
import os
import threading
from collections.abc import Iterator

lazy from huggingface_hub import constants
lazy from transformers.utils import import_utils

_MAX_TIMEOUT_SECONDS = 24 * 60 * 60
_KERNELS_VARIABLE = "USE_HUB_KERNELS"
_kernels_lock = threading.RLock()


def clamp_hub_timeouts() -> None:
    """Limit the timeouts to one day. Mirror setups often set years, and the HTTP client overflows above 24 days."""
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _MAX_TIMEOUT_SECONDS)
    constants.HF_HUB_DOWNLOAD_TIMEOUT = min(constants.HF_HUB_DOWNLOAD_TIMEOUT, _MAX_TIMEOUT_SECONDS)


@contextlib.contextmanager
def disable_hub_kernels() -> Iterator[None]:
    """Keep transformers from downloading and running kernels while it imports and constructs a model class.

    Some modules probe the hub for flash attention on import, and that probe ignores the environment variable.
    """
    with _kernels_lock:
        previous_probe = import_utils.is_flash_attn_kernel_fallback_available
        previous_value = os.environ.get(_KERNELS_VARIABLE)
        import_utils.is_flash_attn_kernel_fallback_available = lambda fa_version: False
        os.environ[_KERNELS_VARIABLE] = "NO"
        try:
            yield
        finally:
            import_utils.is_flash_attn_kernel_fallback_available = previous_probe
            del os.environ[_KERNELS_VARIABLE]
            os.environ.update({} if previous_value is None else {_KERNELS_VARIABLE: previous_value})
