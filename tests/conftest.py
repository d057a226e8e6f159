import collections


def pytest_terminal_summary(terminalreporter):
    """Counts the skipped tests by reason. `pytest -rs` lists them."""
    skipped = terminalreporter.stats.get("skipped", [])
    reasons = collections.Counter(
        report.longrepr[2].removeprefix("Skipped: ") for report in skipped
    )
    for reason, count in reasons.most_common():
        terminalreporter.write_line(f"{count:6} skipped: {reason}")
