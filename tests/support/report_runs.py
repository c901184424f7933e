"""Synthetic runs and extractions with every field that a page shows."""

from dataclasses import replace

from mimir_dlm_plugin.results.extraction_summary import ExtractionRun
from support.scores import create_normal_quantiles, create_result, create_summary


def create_run(members, nonmembers=None, *, ids=None, side="member", fail_above=None, **fields):
    """The non-members default to 200 normal quantiles. Rows count from 0, and `ids` are those of the first rows."""
    nonmembers = create_normal_quantiles(200) if nonmembers is None else nonmembers
    result = replace(create_result(members, nonmembers), access="weights", forward_passes={"target": 400})
    run = create_summary(len(members), side=side, fail_above=fail_above, update=result).run
    size = len(run.texts["row"])
    run.texts["sha256"] = size * [32 * "5a"]
    if ids:
        run.texts["id"] = [*ids, *(size - len(ids)) * [None]]
    run.settings |= {"random_seed": 0, "max_length": None}
    run.data["fingerprint"] = "texts"
    run.target |= {"name": "tuned", "revision": None}
    run.references["base"] |= {"name": "base", "revision": None}
    run.controls["length"] = replace(result, scores=size * [1], forward_passes={})
    return replace(run, **fields)


def create_extraction(recovered_rows, *, value_indices=range(20), texts=None, **fields):
    """Each of 20 members has one random 12-digit number. Rows count from 0."""
    cells = {"side": "member", "copies": 1, "span_type": "number", "scope": "response", "context": "both", "common": 0}
    cells |= {"format_bits": 39, "reference_recovered": 0, "target_exposure": 1.4, "reference_exposure": 1.4}
    cells |= {"decoy_count": 127, "decoy_rank": 64}
    spans = {name: 20 * [value] for name, value in cells.items()} | ({"text": texts} if texts else {})
    spans |= {"row": list(range(20)), "value_index": list(value_indices)}
    spans["target_recovered"] = [int(row in recovered_rows) for row in range(20)]
    run = ExtractionRun(
        settings={"fail_above": None, "detector": ["number"]},
        is_audit=False,
        target={"name": "tuned", "fingerprint": "tuned"},
        reference={"name": "base"},
        texts_id="texts",
        record_counts={"member": 20},
        methods={"sampling": {"samples": 100}},
        spans=spans,
        uniformity_p_values={"number": 0.5},
    )
    return replace(run, **fields)
