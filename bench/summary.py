"""The summary of the wide benchmark, in the form that `docs/performance.md` shows."""

import statistics

import rows
from modes import FIRST_CALL, TABLES
from report import Report, show_seconds
from rows import Row

Results = dict[str, list[Row]]
WORST = 3


def show(plain: Results, held: Results, report: Report) -> None:
    """Print a run beside one that was held to AVX2. Either may be empty."""
    runs = {suffix: run for suffix, run in (("", plain), (" with AVX2", held)) if run}
    titles = [t for t in TABLES if TABLES[t] != FIRST_CALL and (t in plain or t in held)]

    report.table("Work", "Peer", *(f"Mean{suffix}" for suffix in runs))
    for title in titles:
        means = (f"{rows.mean(run[title]):.2f}" if title in run else "" for run in runs.values())
        report.row(title, TABLES[title].peer, *means)

    report.table("Work", "Rows under 1", "Worst rows")
    for suffix, run in runs.items():
        for title in (t for t in titles if t in run and TABLES[t].is_main):
            found = rows.worst_first(run[title])
            behind = f"{sum(row.ratio < 1 for row in found)} of {len(found)}"
            worst = "; ".join(f"{row.ratio:.2f} `{row.name}`" for row in found[:WORST])
            report.row(title + suffix, behind, worst)

    if found := rows.worst_first((plain or held).get(FIRST_CALL.title, [])):
        usual, most = statistics.median(row.ours for row in found), found[0]
        extras = f"{show_seconds(usual)} at the median, and at most {show_seconds(most.ours)}"
        print(f"\nCompiling adds to a step's first call {extras} (`{most.name}`).")
        report.missed += (f"{row.name} (first call)" for row in found if row.ratio < 1)
