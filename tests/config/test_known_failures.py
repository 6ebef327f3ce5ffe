import pytest

from harness.config.known_failures import Listed, read_known_failures
from harness.core.cell import KnownFailure
from harness.util.errors import UsageError

ENTRY = "- cell: {backend: Paged, block_size: [16, 48]}\n  reason: It  leaks.\n  link: https://example.org/1\n"


def read(folder, text):
    (folder / "known.yaml").write_text(text, encoding="utf-8")
    return read_known_failures(folder / "known.yaml")


def test_a_list_however_it_was_saved(tmp_path):
    values = {"backend": ["paged"], "block_size": ["16", "48"]}
    expected = [Listed(values, KnownFailure("It leaks.", "https://example.org/1"))]
    windows = "\ufeff" + ENTRY.replace("cell", "Cell").replace("backend", "BACKEND").replace("\n", "\r\n\r\n")
    assert read(tmp_path, ENTRY) == read(tmp_path, windows) == expected
    assert read(tmp_path, "# None yet.") == read(tmp_path, "{}") == []


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (ENTRY + ENTRY.replace("reason", "reasn"), "line 5: unknown key 'reasn'. Did you mean reason"),
        (ENTRY.replace("backend", "bakend"), "line 1: cell: unknown key 'bakend'. Did you mean backend"),
        (ENTRY.replace("https", "javascript"), "line 3: link: .*https"),
        (ENTRY.replace("It  leaks.", ""), "reason: Field required"),
        (ENTRY.replace("Paged", "{a: b}"), "line 1: cell: backend takes a value or a list"),
        ("- cell: {}\n  reason: a\n  link: https://example.org", "cell: .*at least 1"),
        ("cell: a", "line 1: .*list"),
        (ENTRY * 1001, "at most 1000"),
    ],
    ids=range(8),
)
def test_a_bad_entry_is_refused_with_its_line(tmp_path, text, message):
    with pytest.raises(UsageError, match=message):
        read(tmp_path, text)
