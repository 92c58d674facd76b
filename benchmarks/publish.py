"""Writes the manual's tables and charts from the results that `run.py --save` left."""

import argparse
import re
from pathlib import Path

from figures import charts, tables
from figures.results import FAILURES, RUN, Results, read
from figures.summaries import HEADLINE, README

ROOT = Path(__file__).resolve().parents[1]
BLOCK = re.compile(
    r"^(<!-- benchmarks/publish.py writes (\w+) -->\n).*?^(<!-- end -->)", re.M | re.S
)


def losses(results: Results) -> str:
    """A folded table for each script that has any."""
    folded = []
    for script, entries in results.items():
        if rows := tables.losses(entries):
            lost = sum(ratio < tables.LOSS for entry in entries for ratio in entry.ratios.values())
            total = sum(len(entry.peers) for entry in entries)
            summary = f"<summary><code>{script}</code>: {lost} of {total} cells</summary>"
            table = tables.markdown(("Table", "Case", "Peer", "Ratio"), rows)
            folded.append(f"<details>{summary}\n\n{table}\n\n</details>")
    return "\n".join(folded)


def blocks(results: Results) -> dict[str, str]:
    found = {
        "speed": tables.headline(results, "docs/figures", README),
        "headline": tables.headline(results, "figures", HEADLINE),
        "losses": losses(results),
    }
    for script, entries in results.items():
        if failed := [entry.case for entry in entries if entry.table == FAILURES]:
            raise ValueError(f"{len(failed)} cases of {script} failed, the first as: {failed[0]}")
        in_order = sorted(entries, key=lambda entry: entry.table == RUN)
        sections = *tables.summaries({script: entries}), *tables.tables(in_order)
        found[script] = "\n\n".join(sections)
    return found


def publish(results: Results, root: Path) -> None:
    texts = blocks(results)

    def fill(block: re.Match[str]) -> str:
        if block[2] not in texts:
            raise ValueError(f"there are no results of {block[2]}")
        return f"{block[1]}\n{texts[block[2]]}\n\n{block[3]}"

    pages = root / "README.md", *root.glob("docs/**/*.md")
    filled = {page: BLOCK.sub(fill, page.read_text(encoding="utf-8")) for page in pages}
    for page, text in filled.items():
        page.write_text(text, encoding="utf-8")
    for name, panels in charts.CHARTS.items():
        charts.draw(panels, results, root / "docs" / "figures" / f"{name}.svg")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("results", type=Path, nargs="?", default=ROOT / "benchmarks" / "data" / "results")
    add("--root", type=Path, default=ROOT, help="the folder that holds README.md and docs/")
    options = parser.parse_args()
    try:
        publish(read(options.results), options.root)
    except (OSError, ValueError) as error:
        parser.error(f"cannot publish {options.results}: {error}")


if __name__ == "__main__":
    main()
