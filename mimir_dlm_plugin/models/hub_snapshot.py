"""Downloads files of a model repository from the Hugging Face Hub, or finds them in its cache."""

from pathlib import Path

lazy from huggingface_hub import errors, snapshot_download, try_to_load_from_cache

from mimir_dlm_plugin.core.errors import AuditError, summarize_exception
from mimir_dlm_plugin.utils.hub import clamp_hub_timeouts


def download_snapshot(repo_id: str, revision: str | None, cache_dir: str | None, patterns: list[str]) -> Path:
    """Return the snapshot directory, which is named after its commit. Offline, it may lack some matching files."""
    if repo_id.startswith((".", "/", "~")) or repo_id.count("/") > 1 or Path(repo_id).exists():
        raise AuditError("There is no such directory.")
    clamp_hub_timeouts()
    try:
        # A copy in the default cache is not downloaded again into MIMIR's.
        if not try_to_load_from_cache(repo_id, "config.json", cache_dir) and try_to_load_from_cache(
            repo_id, "config.json"
        ):
            cache_dir = None
        return Path(
            snapshot_download(
                repo_id, revision=revision, cache_dir=cache_dir, allow_patterns=patterns, ignore_patterns=["*/*"]
            )
        )
    except errors.IncompleteSnapshotError as error:
        # transformers caches only the files that it reads. The caller reports a required file that is absent.
        return Path(error.snapshot_path)
    except Exception as error:
        raise AuditError(
            f"The name is neither a directory nor an accessible hub repository ({summarize_exception(error)}). "
            "Check the name and the revision; for a gated model, run `hf auth login`."
        ) from error
