"""The one-time cost and the peak memory of `update`."""

import copy
import resource
from unittest import mock

import peft
import torch

from benchmarks.gpu.throughput import open_models, time_audit
from benchmarks.speed.timing import measure_seconds
from mimir_dlm_plugin.engine.differentiation import Differentiator

AUDIT_TEXT_COUNT = 2000


def get_peak_gigabytes(device):
    """On a CPU, the peak of the whole process."""
    if device == "cpu":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    return torch.cuda.max_memory_allocated(device) / 1e9


def measure_update(workload, networks, **options):
    """`one_time_fraction` is relative to the passes of an audit of AUDIT_TEXT_COUNT texts."""
    texts, seconds, create_views = workload.create_texts("full", 4), [], Differentiator._create_views

    def create_timed_views(*arguments):
        views = []
        seconds.append(measure_seconds(lambda: views.extend(create_views(*arguments))))
        return tuple(views)

    with mock.patch.object(Differentiator, "_create_views", create_timed_views):
        total_seconds, _ = time_audit(workload, open_models(workload, networks), "update:passes=4", texts, **options)
    audit_seconds = (total_seconds - sum(seconds)) * (32 / 4) * AUDIT_TEXT_COUNT / len(texts)
    return {
        "texts": len(texts),
        "one_time_seconds": sum(seconds),
        "one_time_fraction": sum(seconds) / audit_seconds,
        "peak_gigabytes": get_peak_gigabytes(workload.device),
    }


def time_update(workload, **options):
    config = peft.LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False)
    lora = peft.get_peft_model(workload.create_network(), config)
    yield {"model": "LoRA"} | measure_update(workload, [lora], **options)
    reference = lora.unload()
    target = copy.deepcopy(reference)
    for weight in target.parameters():
        weight.data += 1e-3 * torch.randn_like(weight)
    yield {"model": "full fine-tune"} | measure_update(workload, [target, reference], **options)
