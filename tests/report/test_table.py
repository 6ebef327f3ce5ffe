from harness.report.entry import entries_of
from harness.report.table import cells_frame
from tests.report_data import HOSTILE, broken_run, hostile_run


def test_the_frame_has_real_dtypes_and_no_figure_for_a_cell_without_one():
    frame = cells_frame(entries_of(broken_run()))
    dtypes = frame.dtypes[["baseline", "n", "page_bytes", "drop", "ttft_p50_ms", "status"]]
    assert [dtype.name for dtype in dtypes] == ["boolean", "Int64", "Int64", "Float64", "Float64", "string"]
    assert frame[frame.status == "regression"]["drop"].tolist() == [0.75]
    assert frame[frame.status == "error"].n.isna().all()


def test_the_frame_leaves_text_as_it_is():
    assert cells_frame(entries_of(hostile_run())).reason.iloc[-1] == HOSTILE
