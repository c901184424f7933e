"""Formats the cost estimate that a run prints before it starts."""

from mimir_dlm_plugin.report.tables import format_pass_counts, format_plain_table
lazy from mimir_dlm_plugin.engine.cost_estimation import CostEstimate


def format_cost_estimate(estimate: CostEstimate) -> str:
    if not estimate.passes_per_text:
        return "Nothing is left to compute."
    rows = [[key, format_pass_counts(counts)] for key, counts in estimate.passes_per_text.items()]
    return (
        f"{format_plain_table([['Planned', 'Passes per text'], *rows])}\nAbout {estimate.pass_count:,} forward passes "
        f"of {estimate.token_count:,} tokens in all, for {estimate.text_count:,} texts, "
        "with shared passes counted once."
    )
