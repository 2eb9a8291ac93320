from tests.support.copies import check_pages_of_several_slabs, check_snapshots


def test_pages_of_several_slabs_are_stored_by_layer_and_come_back():
    check_pages_of_several_slabs("cpu")


def test_a_snapshot_is_stored_by_head_and_layer():
    check_snapshots("cpu")
