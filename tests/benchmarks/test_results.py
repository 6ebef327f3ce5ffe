from importlib import import_module

import pytest

from benchmarks import results
from benchmarks.__main__ import main
from benchmarks.edits.catalogue import EDITS
from benchmarks.edits.edit import edited_source
from benchmarks.table import Table


def test_the_page_is_what_the_stored_output_gives():
    assert results.PAGE.read_text() == results.page(), "run `make results`"


@pytest.mark.parametrize(("words", "is_stored"), [([], True), (["--sample", "2"], False), (["dtype=float16"], False)])
def test_only_a_whole_run_reaches_the_page_and_a_miss_goes_with_it(monkeypatch, tmp_path, words, is_stored):
    table = Table("Location", ["a"], figures={"Located": "1 of 2"}, misses=["too few"])
    monkeypatch.setattr(import_module(results.BENCHMARKS["location"]), "measure", lambda options: table)
    monkeypatch.setattr(results, "STORED", tmp_path)
    assert main(["location", *words]) == 1
    assert ("| Located | 1 of 2 |" in results.page()) == is_stored
    assert ("Missed: too few" in results.page()) == is_stored


@pytest.mark.parametrize("name", EDITS)
def test_each_edit_fits_the_installed_vllm(name):
    assert compile(edited_source(EDITS[name]), name, "exec")
