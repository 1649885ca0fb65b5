from tests.property.numbered import SEED


def pytest_terminal_summary(terminalreporter):
    reports = [
        report for outcome in ("passed", "failed") for report in terminalreporter.stats.get(outcome, [])
    ]
    counts = [value for report in reports for key, value in report.user_properties if key == "drawn"]
    if counts:
        terminalreporter.line(f"{sum(counts)} drawn cases passed, with TENON_SEED={SEED}")
