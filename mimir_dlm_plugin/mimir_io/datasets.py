"""Loads MIMIR's data sources: token arrays, the hub, the local cache, presampled text and named data sets."""

import itertools
import json
import logging
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mimir_dlm_plugin.core.errors import AuditError, summarize_exception
from mimir_dlm_plugin.core.texts import MEMBER, NONMEMBER, Passage, Record, Texts
from mimir_dlm_plugin.data.columns import get_cell, require_text
from mimir_dlm_plugin.data.rows import Row, read_rows
from mimir_dlm_plugin.mimir_io.config import Config, get_cache_directory, get_source_slug
from mimir_dlm_plugin.mimir_io.hub import download_hub_file
from mimir_dlm_plugin.utils.files import write_text

log = logging.getLogger("mimir_dlm")
SPLIT_BY_SIDE = {MEMBER: "train", NONMEMBER: "test"}
_UNSUPPORTED_DATASETS = ("writing", "english", "german", "pubmed")


class LoadedSide(NamedTuple):
    items: Sequence[Any]
    """Texts, lists of passages or rows of token ids."""
    filtered_rows: dict[str, list[int]]
    """By reason, the source rows that were dropped or truncated."""


def load_texts(config: Config, with_neighbours: bool = False) -> Texts:
    loaded_by_side = {side: load_side(config, side) for side in SPLIT_BY_SIDE}
    texts = create_texts(
        config, {side: loaded_side.items for side, loaded_side in loaded_by_side.items()}, with_neighbours
    )
    filtered_rows = {side: loaded_side.filtered_rows for side, loaded_side in loaded_by_side.items()}
    return Texts(texts.records, texts.source | {"filtered": filtered_rows})


def load_side(config: Config, side: str) -> LoadedSide:
    presampled = config[f"presampled_dataset_{side}"]
    if config["pretokenized"]:
        return LoadedSide(_load_token_array(presampled, side), {})
    if config["load_from_hf"] or config["load_from_cache"]:
        if presampled:
            log.warning(
                "As in MIMIR, %s is not read unless load_from_hf and load_from_cache are both false.", presampled
            )
        return LoadedSide(read_cached_rows(config, side), {})
    name = config[f"dataset_{side}"]
    key = config["dataset_key"] or ("document" if name == "xsum" else "text")
    rows = read_rows(presampled, {key.casefold()}) if presampled else _read_named_dataset(config, side)
    values = ((row, get_cell(row, key, "dataset_key") if isinstance(row.value, dict) else row.value) for row in rows)
    if config["full_doc"]:
        return LoadedSide([value for _, value in itertools.islice(values, config["n_samples"])], {})
    texts, filtered_rows = _filter_texts((require_text(value, row.location) for row, value in values), config)
    for reason, row_numbers in filtered_rows.items():
        log.info("%s source: %d texts %s.", side.capitalize(), len(row_numbers), reason)
    if len(texts) < config["n_samples"]:
        log.warning("n_samples is %d, but only %d %s texts pass the filters.", config["n_samples"], len(texts), side)
    return LoadedSide(texts, filtered_rows)


def create_texts(config: Config, items: dict[str, Sequence[Any]], with_neighbours: bool = False) -> Texts:
    records = []
    for side in SPLIT_BY_SIDE:
        if not len(items[side]):
            raise AuditError(f"There are no {side} texts. Check the source, and min_words ({config['min_words']}).")
        neighbours = (
            _read_cached_neighbours(config, side, len(items[side])) if with_neighbours else [[]] * len(items[side])
        )
        for row, (item, item_neighbours) in enumerate(zip(items[side], neighbours, strict=False), 1):
            records.append(
                Record(side, row, _create_passages(config, item, item_neighbours, f"{side.capitalize()} row {row}"))
            )
    array_paths = {
        side: str(Path(config[f"presampled_dataset_{side}"]).absolute())
        for side in SPLIT_BY_SIDE
        if config["pretokenized"]
    }
    return Texts(records, {"kind": "mimir", "arrays": array_paths})


def _create_passages(config: Config, item: Any, neighbours: list[Any], location: str) -> tuple[Passage, ...]:
    if config["pretokenized"]:
        passages = [Passage(tokens=tuple(item.tolist()))]
    else:
        if config["full_doc"] and not isinstance(item, list):
            raise AuditError(f"{location} is not a list of passages, which full_doc requires.")
        texts = item[: config["max_substrs"]] if config["full_doc"] else [item]
        neighbours_by_passage = [neighbours] if neighbours and isinstance(neighbours[0], str) else neighbours
        neighbour_iterator = itertools.chain(neighbours_by_passage, itertools.repeat(()))
        passages = [Passage(require_text(text, location), neighbours=tuple(next(neighbour_iterator))) for text in texts]
    for passage in passages:
        passage.validate(location)
    return tuple(passages)


def _get_cache_stem(config: Config, side: str) -> str:
    name, source = config[f"dataset_{side}"], config["specific_source"]
    return f"{name}_{get_source_slug(source)}" if name == "the_pile" and source else name


def _get_cache_path(config: Config, side: str, directory_suffix: str = "", name_suffix: str = "") -> Path:
    root = get_cache_directory(config)
    if root is None:
        raise AuditError("The data cache directory is not configured. Set env_config.cache_dir or MIMIR_CACHE_PATH.")
    sizes = "_".join(str(config[name]) for name in ("min_words", "max_words", "n_samples", "max_tokens"))
    directory = Path(root).expanduser() / f"cache_{sizes}" / (SPLIT_BY_SIDE[side] + directory_suffix)
    return directory / f"{_get_cache_stem(config, side)}{name_suffix}.jsonl"


def read_cached_rows(config: Config, side: str, directory_suffix: str = "", name_suffix: str = "") -> list[Any]:
    """Return the rows of a cache file, from the hub or from disk."""
    if config["load_from_hf"]:
        path = download_hub_file(
            _get_cache_stem(config, side),
            SPLIT_BY_SIDE[side] + directory_suffix,
            name_suffix,
            get_cache_directory(config),
        )
        cached_rows = [row.value for row in read_rows(path, ())]
        if len(cached_rows) != config["n_samples"]:
            log.warning(
                "The hub has %d %s rows; taking up to n_samples, %d.", len(cached_rows), side, config["n_samples"]
            )
        return cached_rows[: config["n_samples"]]
    path = _get_cache_path(config, side, directory_suffix, name_suffix)
    if not path.is_file():
        raise AuditError(
            f"There is no cache file {path}. The path is derived from cache_dir, min_words, max_words, n_samples, "
            "max_tokens and specific_source; a run with dump_cache writes it."
        )
    return [row.value for row in read_rows(path, ())]


def _read_cached_neighbours(config: Config, side: str, text_count: int) -> list[Any]:
    section = config["neighborhood_config"]
    swap_suffix = "_in_place_swap" if section["original_tokenization_swap"] else ""
    cached_rows = read_cached_rows(
        config, side, "_neighbors", f"_neighbors_{max(section['n_perturbation_list'])}_{section['model']}{swap_suffix}"
    )
    if len(cached_rows) != text_count:
        raise AuditError(
            f"The neighbour cache has {len(cached_rows)} {side} rows for {text_count} texts. Dump it again."
        )
    return cached_rows


def dump_cache(config: Config) -> None:
    for side in SPLIT_BY_SIDE:
        path = _get_cache_path(config, side)
        content = "".join(json.dumps(item) + "\n" for item in load_side(config, side).items)
        if path.exists() and path.read_bytes() != content.encode():
            raise AuditError(f"The cache file {path} exists with other texts. Remove it, or set another cache_dir.")
        write_text(path, content, private=True)
        log.info("Wrote %s. Run again with load_from_cache to use it.", path)


def _load_token_array(path: str | None, side: str) -> Any:
    if not path:
        raise AuditError(f"pretokenized needs presampled_dataset_{side} to name a .npy file.")
    try:
        array = np.load(path, allow_pickle=False)
    except (OSError, ValueError, EOFError) as error:
        raise AuditError(
            f"Could not read {path} as a .npy array of token ids ({summarize_exception(error)})."
        ) from error
    if not isinstance(array, np.ndarray) or array.ndim != 2 or array.dtype.kind not in "iu":
        raise AuditError(f"{path} must contain a 2-dimensional integer array, with one row of token ids per text.")
    return array


def get_data_source(config: Config) -> str | None:
    return config["env_config"]["data_source"] or os.environ.get("MIMIR_DATA_SOURCE")


def _read_named_dataset(config: Config, side: str) -> Iterable[Row]:
    name = config[f"dataset_{side}"]
    if name in _UNSUPPORTED_DATASETS:
        raise AuditError(f"dataset_{side}={name} does not load in MIMIR either. Use presampled_dataset_{side}.")
    if name != "the_pile":
        split = "train[:100]" if "human" in name else "test" if "nthngdy" in name else "train"
        return read_rows(f"{name}@{split}", ())
    if (root := get_data_source(config)) is None:
        raise AuditError(
            "The directory of the Pile is not configured. Set env_config.data_source or MIMIR_DATA_SOURCE."
        )
    path = Path(root).absolute() / "pile" / ("00.jsonl.zst" if side == MEMBER else "test.jsonl.zst")
    rows = list(itertools.islice(read_rows(path, ()), max(10_000, config["max_data"])))
    if (source := config["specific_source"]) is None:
        return rows
    subsets = [get_cell(row, "meta", "a Pile file")["pile_set_name"] for row in rows]
    if source not in subsets:
        raise AuditError(f"{path} has no specific_source {source!r}, only {', '.join(sorted(set(subsets)))}.")
    return [row for row, subset in zip(rows, subsets, strict=True) if subset == source]


def _filter_texts(texts: Iterable[str], config: Config) -> LoadedSide:
    """Apply MIMIR's filters in MIMIR's order."""
    seen_texts: set[str] = set()
    selected_texts: list[str] = []
    filtered_rows: dict[str, list[int]] = {}
    for row, text in enumerate(texts, 1):
        word_ends = [word.end() for word in re.finditer(r"\S+", text)]
        if text in seen_texts:
            filtered_rows.setdefault("left out as repeats", []).append(row)
        elif len(word_ends) < config["min_words"]:
            filtered_rows.setdefault("left out for min_words", []).append(row)
        elif not config["max_words_cutoff"]:
            if len(word_ends) < config["max_words"]:
                selected_texts.append(text)
            else:
                filtered_rows.setdefault("left out for max_words", []).append(row)
        else:
            selected_texts.append(text[: max(word_ends[: config["max_words"]], default=0)])
            if len(word_ends) > config["max_words"]:
                filtered_rows.setdefault("cut at max_words", []).append(row)
        seen_texts.add(text)
        if len(selected_texts) == min(config["n_samples"], config["max_data"]):
            break
    return LoadedSide(selected_texts, filtered_rows)
