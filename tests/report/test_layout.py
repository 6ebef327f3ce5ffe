import pytest

from harness.core.evidence import GroupGeometry
from harness.report.templating import templates_of
from harness.util.text import count


@pytest.mark.parametrize(
    ("strides", "is_flagged"),
    [((512, 256, 16, 2), True), ((512, 512 * 24, 16, 2), False), (None, True)],
    ids=["block-major", "head-major", "unknown"],
)
def test_a_stride_below_the_page_is_flagged_unless_heads_lie_apart(strides, is_flagged):
    group = GroupGeometry("FullAttentionSpec", 2, page_bytes=1024, page_stride_bytes=512, view_strides_bytes=strides)
    template = templates_of("harness.report").get_template("layout.html", globals={"count": count})
    figure = template.module.page_layout(group)
    assert ("smaller than the allocated page" in figure) == is_flagged
    assert ("head-major" in figure) != is_flagged
