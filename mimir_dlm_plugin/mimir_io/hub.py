"""Downloads the files of MIMIR's hub data set, whose loading script current `datasets` releases reject."""

from pathlib import Path

lazy import huggingface_hub

from mimir_dlm_plugin.core.errors import AuditError, summarize_exception
from mimir_dlm_plugin.utils.hub import clamp_hub_timeouts

REPOSITORY = "iamgroot42/mimir"
_NGRAM_SPLITS = ("ngram_7_0.2", "ngram_13_0.2", "ngram_13_0.8")
_DOMAINS = ("arxiv", "dm_mathematics", "github", "hackernews", "pile_cc", "pubmed_central", "wikipedia_(en)")
_SPLITS_BY_SOURCE = {
    **dict.fromkeys(_DOMAINS, _NGRAM_SPLITS),
    **dict.fromkeys(("full_pile", "c4", "temporal_wiki"), ("none",)),
    "temporal_arxiv": ("2020_08", "2021_01", "2021_06", "2022_01", "2022_06", "2023_01", "2023_06"),
}


def get_hub_path(stem: str, split_directory: str, name_suffix: str = "") -> str:
    """Return the repository path for a local cache file's stem, such as the_pile_github_ngram_13_<0.8_truncated."""
    source = next((source for source in _SPLITS_BY_SOURCE if stem.startswith(f"the_pile_{source}")), None)
    if source is None:
        raise AuditError(
            f"The hub data set has no file for {stem}. With load_from_hf, which defaults to true, the data "
            f"set must be the_pile, and specific_source must start with one of {', '.join(_SPLITS_BY_SOURCE)}. "
            "For local or cached data, set load_from_hf to false."
        )
    stem_suffix = stem.removeprefix(f"the_pile_{source}")[1:]
    split = stem_suffix.replace("<", "").replace(">", "").rsplit("_truncated", 1)[0] or "none"
    if split not in _SPLITS_BY_SOURCE[source]:
        valid_sources = ", ".join(
            source if known_split == "none" else f"{source}_{known_split}" for known_split in _SPLITS_BY_SOURCE[source]
        )
        raise AuditError(
            f"The hub source {source} has no split {split!r}. Set specific_source to one of {valid_sources}."
        )
    row_count = 10_000 if source == "full_pile" else 1000
    name = source if split == "none" else f"{source}_{split}"
    return f"cache_100_200_{row_count}_512/{split_directory}/{name}{name_suffix}.jsonl"


def download_hub_file(stem: str, split_directory: str, name_suffix: str, cache_dir: str | None) -> Path:
    path = get_hub_path(stem, split_directory, name_suffix)
    clamp_hub_timeouts()
    try:
        return Path(huggingface_hub.hf_hub_download(REPOSITORY, path, repo_type="dataset", cache_dir=cache_dir))
    except Exception as error:
        raise AuditError(
            f"Could not fetch {path} ({summarize_exception(error)}). The data set is gated: accept its terms at "
            f"https://huggingface.co/datasets/{REPOSITORY}, then run `hf auth login` or set HF_TOKEN."
        ) from error
