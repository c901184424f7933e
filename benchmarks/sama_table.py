"""Reproduces Table 1 of the SAMA paper: for each MIMIR domain, fine-tune, then run SAMA and its twelve baselines.

Start it with `accelerate launch -m benchmarks.sama_table`. An interrupted run resumes.
"""

import argparse
import math
from pathlib import Path

import mimir_dlm_plugin as dlm
from mimir_dlm_plugin.data.sources import read_passages
from mimir_dlm_plugin.mimir_io.hub import download_hub_file, get_hub_path
from mimir_dlm_plugin.settings import ColumnSettings
from mimir_dlm_plugin.training.saving import is_trained
from mimir_dlm_plugin.utils.distributed import get_distributed_context, is_main_process

DOMAINS = ("arxiv", "github", "hackernews", "pubmed_central", "wikipedia_(en)", "pile_cc")
# Four covers of four masks are the paper's 16 masks for each baseline.
COVERING_ATTACKS = (
    "loss",
    "zlib",
    "lowercase",
    "min_k",
    "min_k++",
    "ref:ratio=true",
    "recall:num_shots=7",
    "con_recall:num_shots=7",
)
EFFECTIVE_BATCH_SIZE = 48


def read_domain_texts(domain, split, arguments):
    stem = f"the_pile_{domain}_ngram_13_0.8"
    path = arguments.data / get_hub_path(stem, split) if arguments.data else download_hub_file(stem, split, "", None)
    return [passage.text for passage in read_passages(path, ColumnSettings())][: arguments.n_samples]


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--base_model", default="GSAI-ML/LLaDA-8B-Base")
    parser.add_argument("--filler", default="FacebookAI/roberta-base", help="proposes the neighbour attack's swaps")
    parser.add_argument("--data", type=Path, help="a copy of the iamgroot42/mimir repository (default: the hub)")
    parser.add_argument("--domains", nargs="+", default=DOMAINS)
    parser.add_argument("--n_samples", type=int, default=1000)
    parser.add_argument("--out", type=Path, default=Path("benchmarks/work/sama_table"))
    arguments = parser.parse_args(argv)
    attacks = [f"{name}{',' if ':' in name else ':'}repeats=4" for name in (*COVERING_ATTACKS, "sama")]
    attacks += ["bow", "secmi", "pia", f"ne:filler={arguments.filler}", "rarity"]
    for domain in arguments.domains:
        members, nonmembers = (read_domain_texts(domain, split, arguments) for split in ("train", "test"))
        target, accumulation_steps = (
            arguments.out / "models" / domain,
            math.ceil(EFFECTIVE_BATCH_SIZE / 2 / get_distributed_context().world_size),
        )
        if not is_trained(target):
            dlm.finetune(
                arguments.base_model, members, target, max_length=512, batch_size=2, accumulate=accumulation_steps
            )
        dlm.audit(
            target,
            members,
            nonmembers,
            ref_model=arguments.base_model,
            attacks=attacks,
            max_length=512,
            out=arguments.out / domain,
        )
    if not is_main_process():
        return
    for suffix in ("md", "html"):
        dlm.write_report([arguments.out / domain for domain in arguments.domains], arguments.out / f"table.{suffix}")


if __name__ == "__main__":
    main()
