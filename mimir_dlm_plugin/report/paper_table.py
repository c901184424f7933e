"""The table of one metric by attack, source and checkpoint, with the mean and standard deviation over seeds."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import batched
from statistics import fmean, stdev
from typing import NamedTuple

from mimir_dlm_plugin.report.comparison import AttackLabel, Comparison, Condition, Measurement
from mimir_dlm_plugin.report.markup import escape_latex, escape_markdown, format_latex_row
from mimir_dlm_plugin.report.tables import GENERATOR_COMMENT, format_pass_counts, format_plain_table
from mimir_dlm_plugin.results.schema import NO_LABELS, TARGET_LABELS

# A larger table is split into blocks, so that each fits on a page.
_MAX_COLUMN_COUNT, _MAX_ROW_COUNT = 6, 40


class Cell(NamedTuple):
    text: str
    spread: str = ""
    remark: str = ""
    is_best: bool = False


class Panel(NamedTuple):
    """The rows of one checkpoint. The title is empty if the checkpoints are the columns."""

    title: str
    rows: list[list[Cell]]


class Block(NamedTuple):
    header: list[str]
    panels: list[Panel]


@dataclass(frozen=True)
class PaperTable:
    caption: str
    warnings: list[str]
    notes: list[str]
    label_column_count: int
    blocks: list[Block]


def build_paper_table(comparison: Comparison) -> PaperTable:
    conditions = list(comparison.run_names)
    seed_count = max(map(len, comparison.run_names.values()))
    has_knowledge_column = any(label.knowledge != NO_LABELS for label in comparison.cells)
    label_header = ["Attack", "Passes", "Access", *(["Knows"] if has_knowledge_column else [])]
    subject, columns, panels = _arrange_conditions(comparison, conditions)
    cells = {condition: _format_column(comparison, condition, seed_count) for condition in conditions}

    def build_rows(row_conditions: list[Condition | None]) -> Iterator[list[Cell]]:
        for label, measurements in comparison.cells.items():
            if seeds := [seed for key in row_conditions if key in measurements for seed in measurements[key]]:
                texts = [label.key, _format_cost(seeds), label.access, label.knowledge][: len(label_header)]
                yield [*map(Cell, texts), *(cells[key][label] if key else Cell("-") for key in row_conditions)]

    blocks: list[Block] = []
    block_width = math.ceil(len(columns) / math.ceil(len(columns) / _MAX_COLUMN_COUNT))
    for block_columns in batched(columns, block_width, strict=False):
        row_count = math.inf
        for title, condition_by_column in panels.items():
            if rows := list(build_rows([condition_by_column.get(column) for column in block_columns])):
                if row_count + len(rows) >= _MAX_ROW_COUNT:
                    blocks.append(Block([*label_header, *block_columns], []))
                    row_count = 0
                blocks[-1].panels.append(Panel(title, rows))
                row_count += len(rows) + 1
    spread = f": the mean and standard deviation over {seed_count} seeds" if seed_count > 1 else ""
    caption = f"{comparison.metric.label} for each attack {subject}{spread}. The highest value is in bold."
    remarks = "".join(cell.remark for column in cells.values() for cell in column.values())
    warnings, notes = list(comparison.find_differences()), list(_format_notes(comparison, remarks))
    return PaperTable(caption, warnings, notes, len(label_header), blocks)


def _arrange_conditions(
    comparison: Comparison, conditions: list[Condition]
) -> tuple[str, list[str], dict[str, dict[str, Condition]]]:
    """Return the caption's subject, the column names, and the conditions by panel title and column name."""
    sources, checkpoints = comparison.sources, comparison.checkpoints
    if len(checkpoints) == 1:
        return f"on {checkpoints[0]}", sources, {"": {condition.source: condition for condition in conditions}}
    if len(sources) > 1:
        panels: dict[str, dict[str, Condition]] = {checkpoint: {} for checkpoint in checkpoints}
        for condition in conditions:
            panels[condition.checkpoint][condition.source] = condition
        return "by model and source", sources, panels
    if len({condition.model for condition in conditions}) > 1:
        return f"on {sources[0]}", checkpoints, {"": dict(zip(checkpoints, conditions, strict=True))}
    steps = ["final" if condition.step is None else f"step {condition.step}" for condition in conditions]
    return f"on {conditions[0].model}, for {sources[0]}", steps, {"": dict(zip(steps, conditions, strict=True))}


def _format_column(comparison: Comparison, condition: Condition, seed_count: int) -> dict[AttackLabel, Cell]:
    metric, cells = comparison.metric, {}
    for label, measurements in comparison.cells.items():
        if seeds := measurements.get(condition):
            values = [seed.estimate.value for seed in seeds]
            remark = "" if all(metric.is_supported(seed.attack) for seed in seeds) else "*"
            cells[label] = Cell(
                metric.format_value(fmean(values)),
                metric.format_value(stdev(values)) if len(values) > 1 else "",
                remark + (f" (n={len(values)})" if len(values) < seed_count else ""),
            )
    # Compare the rounded values, so that two equal numbers are never set differently.
    rounded_values = {float(cell.text) for cell in cells.values()}
    best_value = max(rounded_values) if len(rounded_values) > 1 else None
    return dict.fromkeys(comparison.cells, Cell("-")) | {
        label: cell._replace(is_best=float(cell.text) == best_value) for label, cell in cells.items()
    }


def _format_cost(measurements: list[Measurement]) -> str:
    """Return the passes per text, or their range if the runs differ."""
    costs = [measurement.attack.result.passes_per_text for measurement in measurements]
    counted_costs = sorted((cost for cost in costs if cost is not None), key=lambda cost: sum(cost.values()))
    return " to ".join(dict.fromkeys(map(format_pass_counts, counted_costs[:1] + counted_costs[-1:] or costs)))


def _format_notes(comparison: Comparison, remarks: str) -> Iterator[str]:
    yield "Passes are per text: the target's + the reference's, as if the attack ran alone."
    if "*" in remarks:
        yield "* Too few non-members to support this rate."
    if "(n=" in remarks:
        yield "n is the number of seeds, where a value has fewer than the others."
    if any(label.knowledge == TARGET_LABELS for label in comparison.cells):
        yield "An attack that knows the target's labels is a stronger attacker than the others."


def _format_cell(cell: Cell, escape: Callable[[str], str], bold_format: str, spread_format: str) -> str:
    text = bold_format % escape(cell.text) if cell.is_best else escape(cell.text)
    return (
        text + (spread_format % cell.spread if cell.spread else "") + (f" {escape(cell.remark)}" if cell.remark else "")
    )


def format_markdown(table: PaperTable) -> str:
    parts = [f"<!-- {GENERATOR_COMMENT} -->", escape_markdown(table.caption)]
    for header, panels in table.blocks:
        rows = [["Model", *map(escape_markdown, header)]] + [
            [escape_markdown(title), *(_format_cell(cell, escape_markdown, "**%s**", " ± %s") for cell in row)]
            for title, panel_rows in panels
            for row in panel_rows
        ]
        parts.append(format_plain_table(rows if panels[0].title else [row[1:] for row in rows], "github"))
    return "\n\n".join([*parts, *map(escape_markdown, table.warnings + table.notes)]) + "\n"


def format_latex(table: PaperTable) -> str:
    """Return `tabular` environments without a float, for `\\input` into the user's own."""
    lines = [
        rf"% {GENERATOR_COMMENT} It needs \usepackage{{booktabs}}; with graphicx, it shrinks to the line width.",
        *(f"% {escape_latex(text)}" for text in (table.caption, *table.notes)),
    ]
    for index, (header, panels) in enumerate(table.blocks):
        alignment = "l" * table.label_column_count + "c" * (len(header) - table.label_column_count)
        lines += [r"\par\medskip"] if index else []
        lines += [
            r"{\providecommand{\resizebox}[3]{#3}\noindent%",
            r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            rf"\begin{{tabular}}{{{alignment}}}",
            r"\toprule",
            format_latex_row(list(map(escape_latex, header))),
        ]
        for title, rows in panels:
            lines.append(r"\midrule")
            if title:
                lines.append(rf"\multicolumn{{{len(header)}}}{{l}}{{\textit{{{escape_latex(title)}}}}} \\")
            lines += [
                format_latex_row([_format_cell(cell, escape_latex, r"\textbf{%s}", r" $\pm$ %s") for cell in row])
                for row in rows
            ]
        lines += [r"\bottomrule", r"\end{tabular}}}"]
    # A warning is typeset, so that it cannot be overlooked.
    return "\n".join([*lines, *(f"\n{escape_latex(warning)}" for warning in table.warnings), ""])
