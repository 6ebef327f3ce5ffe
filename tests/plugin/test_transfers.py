from types import SimpleNamespace

from harness.plugin.transfers import LoadWatch


def test_a_chosen_load_ends_only_after_its_request_and_others_pass():
    reports = iter([({"cmpl-slow-0", "cmpl-other-0", "cmpl-lost-0"}, {"cmpl-lost-0"}), (set(), set()), (set(), set())])

    def results(_):
        loaded, failed = next(reports)
        return SimpleNamespace(finished_recving=loaded, failed_recving=failed)

    connector = SimpleNamespace(get_transfer_results=results)
    counts = {}
    watch = LoadWatch(connector, counts)
    assert watch.hold("slow") == []
    assert connector.get_transfer_results(set()).finished_recving == {"cmpl-other-0", "cmpl-lost-0"}
    assert watch.hold("slow") == ["cmpl-slow-0"]
    assert connector.get_transfer_results({"cmpl-other-0"}).finished_recving == set()
    assert connector.get_transfer_results({"cmpl-slow-0"}).finished_recving == {"cmpl-slow-0"}
    assert counts == {"failed_loads": 1, "cancelled_loads": 1}
