"""junit.xml: one test case per cell. It is green only when the exit code is 0."""

from xml.etree.ElementTree import Element, SubElement, indent, tostring

from harness.report.entry import CellView
from harness.report.overview import Overview
from harness.util.text import log_end, one_line, printable

OUTCOMES = {"regression": "failure", "error": "error", "inconclusive": "error", "unsupported": "skipped"}
TOTALS = {"tests": "testcase", "failures": "*/failure", "errors": "*/error", "skipped": "*/skipped"}
LOG_CHARS = 4000


def junit_xml(overview: Overview) -> str:
    suite = Element("testsuite", name=overview.run.name)
    suite.extend([_case(entry) for entry in overview.entries])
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


def _case(entry: CellView) -> Element:
    result = entry.judged.result
    case = Element(
        "testcase",
        classname=f"kvharness.{entry.judged.exam.dataset}",
        name=f"{entry.id} [{entry.fault_mark}]" if entry.fault_mark else entry.id,
        time=f"{result.seconds:.1f}",
    )
    known = entry.judged.known_failure
    if known and entry.judged.excused:
        SubElement(case, "skipped", type="known failure", message=one_line(f"{known.reason} ({known.link})"))
    elif tag := OUTCOMES.get(entry.standing):
        outcome = SubElement(case, tag, type=entry.status, message=one_line(entry.reason))
        outcome.text = None if tag == "skipped" else log_end(result.log_tail, LOG_CHARS)
    lines = [
        f"{entry.status}: {entry.reason}",
        entry.detectors and f"detectors: {entry.detectors}",
        entry.context,
        *entry.marks,
        f"rerun: {entry.rerun}",
        entry.diagnose and f"next: {entry.diagnose}",
    ]
    SubElement(case, "system-out").text = "\n".join(line for line in lines if line)
    return case
