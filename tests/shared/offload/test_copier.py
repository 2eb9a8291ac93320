from tests.support.copies import check_pages_of_several_slabs


def test_pages_of_several_slabs_are_stored_by_layer_and_come_back():
    check_pages_of_several_slabs("cpu")
