"""junit.xml: one test case per cell. It is green only when the exit code is 0."""

from xml.etree.ElementTree import Element, SubElement, indent, tostring

from harness.analysis.judged_run import JudgedRun
from harness.report.entry import CellView
from harness.report.overview import Overview, as_overview
from harness.util.text import log_end, one_line, printable

OUTCOMES = {"regression": "failure", "error": "error", "inconclusive": "error", "unsupported": "skipped"}
TOTALS = {"tests": "testcase", "failures": "*/failure", "errors": "*/error", "skipped": "*/skipped"}
LOG_CHARS = 4000


def junit_xml(judged: JudgedRun | Overview) -> str:
    overview = as_overview(judged)
    suite = Element("testsuite", name=overview.run.name)
    suite.extend([_case(view) for view in overview.entries])
    if overview.status != "pass" and not overview.troubled:
        case = SubElement(suite, "testcase", classname="kvharness", name="sweep")
        SubElement(case, "error", type=overview.status, message=overview.headline)
    totals = {name: str(len(suite.findall(path))) for name, path in TOTALS.items()}
    totals["time"] = f"{sum(cell.result.seconds for cell in overview.run.cells):.1f}"
    suite.attrib.update(totals)
    root = Element("testsuites", totals, name="kvharness")
    root.append(suite)
    indent(root)
    return '<?xml version="1.0" encoding="UTF-8"?>\n' + printable(tostring(root, encoding="unicode")) + "\n"


def _case(view: CellView) -> Element:
    result = view.judged.result
    case = Element(
        "testcase",
        classname=f"kvharness.{view.judged.exam.dataset}",
        name=f"{view.id} [{view.fault_mark}]" if view.fault_mark else view.id,
        time=f"{result.seconds:.1f}",
    )
    known = view.judged.known_failure
    if known and view.judged.excused:
        SubElement(case, "skipped", type="known failure", message=one_line(f"{known.reason} ({known.link})"))
    elif tag := OUTCOMES.get(view.standing):
        outcome = SubElement(case, tag, type=view.status, message=one_line(view.reason))
        outcome.text = None if tag == "skipped" else log_end(result.log_tail, LOG_CHARS)
    lines = [
        f"{view.status}: {view.reason}",
        view.grounds,
        view.context,
        *view.marks,
        f"rerun: {view.rerun}",
        view.diagnose and f"next: {view.diagnose}",
    ]
    SubElement(case, "system-out").text = "\n".join(line for line in lines if line)
    return case
