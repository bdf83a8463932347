"""`pytest --summary FILE`: the card, the build and each test's outcome, as JSON."""

import json
from collections import Counter

from cula_core.dsl.build import current_build
from cula_core.dsl.target import has_gpu, target


class Summary:
    def __init__(self, path, simulated):
        self.path, self.simulated, self.results = path, simulated, {}

    def pytest_runtest_logreport(self, report):
        if report.when == "call" or not report.passed:
            result = {
                "outcome": report.outcome,
                "properties": [list(each) for each in report.user_properties],
            }
            if not report.passed:
                result["reason"] = report.longrepr[2] if report.skipped else report.longreprtext[-2000:]
            if self.results.get(report.nodeid, {}).get("outcome") != "failed":
                self.results[report.nodeid] = result

    def pytest_collectreport(self, report):
        if report.failed:
            self.results[report.nodeid] = {"outcome": "failed", "reason": report.longreprtext[-2000:]}

    def pytest_sessionfinish(self):
        summary = {
            "version": 1,
            "card": None if self.simulated else card(),
            "simulated": self.simulated,
            "build": str(current_build()),
            "counts": Counter(each["outcome"] for each in self.results.values()),
            "results": self.results,
        }
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.path.write_text(json.dumps(summary, indent=2) + "\n")


def card():
    if not has_gpu():
        return None
    from cuda.bindings import driver

    name = driver.cuDeviceGetName(256, driver.cuDeviceGet(0)[1])[1].partition(b"\0")[0].decode()
    return {"name": name, "arch": target(), "driver": driver.cuDriverGetVersion()[1]}
