"""Detects and recovers from out-of-memory errors."""

import gc
from collections.abc import Callable

import torch

_ERROR_MESSAGES = ("can't allocate memory", "out of memory", "CUBLAS_STATUS_ALLOC_FAILED")


def is_out_of_memory_error(error: BaseException) -> bool:
    has_message = isinstance(error, RuntimeError) and any(message in str(error) for message in _ERROR_MESSAGES)
    return has_message or isinstance(error, torch.OutOfMemoryError | MemoryError)


def release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def run_with_oom_retry[T](operation: Callable[[], T], reduce_memory_use: Callable[[], bool]) -> T:
    """Call `operation` again after each out-of-memory error, until `reduce_memory_use` returns False."""
    while True:
        try:
            return operation()
        except Exception as error:
            if not is_out_of_memory_error(error) or not reduce_memory_use():
                raise
        # Outside the handler, since the traceback keeps the failed call's tensors alive.
        release_memory()
