"""Which `gpu` tests CI runs on the simulator. `.ci/simulate` loads this plugin.

    @pytest.mark.simulated("sm_90a", "sm_120a")             # every case, on these architectures
    @pytest.mark.simulated("sm_90a", family="kda")          # the cases with this parameter
    @pytest.mark.simulated("sm_90a", length=[1, 17])        # or with one of these
    @pytest.mark.simulated("sm_90a", may_skip="refused")    # a skip whose reason has this text is expected

Markers add up, but those of a test take the place of its module's. A `hardware` test is never selected.
Any other skip fails the run, and so does a marker that selects nothing.
"""

import pytest

ARCHITECTURES = ("sm_80", "sm_90a", "sm_100a", "sm_120a")


def pytest_addoption(parser):
    parser.addoption(
        "--marked-for", choices=ARCHITECTURES, help="run only the tests that are marked `simulated` for this"
    )


def markers_of(item):
    return next(filter(None, (_own_markers(node) for node in item.iter_parents())), [])


def _own_markers(node):
    return [marker for marker in node.own_markers if marker.name == "simulated"]


def selects(marker, item):
    if item.get_closest_marker("hardware"):
        return False
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    return all(
        parameters[name] in (wanted if isinstance(wanted, list) else [wanted])
        for name, wanted in marker.kwargs.items()
        if name in parameters
    )


def selecting(item):
    """The markers that put `item` in this run."""
    arch = item.config.getoption("--marked-for")
    return [marker for marker in markers_of(item) if arch in marker.args and selects(marker, item)]


def mistakes(items):
    """What is wrong with the markers of one module's or one class's tests."""
    for item in items:
        for marker in markers_of(item):
            if not marker.args or not set(marker.args) <= set(ARCHITECTURES):
                yield f"{item.nodeid}: `simulated` takes some of {ARCHITECTURES}, not {marker.args}."
            elif not any(selects(marker, each) for each in items if marker in markers_of(each)):
                yield f"{item.nodeid}: its `simulated` marker, with {marker.kwargs}, selects no test."


def fail_for_the_skip(report):
    report.outcome, report.longrepr = "failed", f"A skip that CI does not expect. {report.longrepr[2]}"


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    report = yield
    if report.skipped:
        fail_for_the_skip(report)
    elif mistake := next(mistakes([each for each in report.result if isinstance(each, pytest.Item)]), None):
        report.outcome, report.longrepr = "failed", mistake
    return report


def pytest_collection_modifyitems(config, items):
    config.hook.pytest_deselected(items=[item for item in items if not selecting(item)])
    items[:] = filter(selecting, items)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and not hasattr(report, "wasxfail"):
        expected = [marker.kwargs["may_skip"] for marker in selecting(item) if "may_skip" in marker.kwargs]
        if not any(text in report.longrepr[2] for text in expected):
            fail_for_the_skip(report)
    return report
