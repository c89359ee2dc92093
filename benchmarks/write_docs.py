"""Writes the tables of docs/benchmark.md from benchmarks/results.json, between the comments that name suites."""

import argparse
import re
from pathlib import Path

from harness.results import PUBLISHED, Results
from harness.tables import markdown

PAGE = Path(__file__).parents[1] / "docs" / "benchmark.md"


def filled(page: str, results: Results) -> str:
    def section(found: re.Match[str]) -> str:
        return f"<!-- results: {found[1]} -->\n{markdown(found[1], results)}\n\n<!-- end -->"

    return re.sub(r"<!-- results: (\w+) -->.*?<!-- end -->", section, page, flags=re.DOTALL)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chart", action="store_true", help="also draw docs/speed.svg, which needs matplotlib")
    arguments, results = parser.parse_args(), Results(PUBLISHED)
    PAGE.write_text(filled(PAGE.read_text("utf-8"), results), "utf-8")
    if arguments.chart:
        from harness.chart import draw

        draw(results, PAGE.with_name("speed.svg"))


if __name__ == "__main__":
    main()
