from tests.system.routing import compare


def test_cache_aware_routing_hits_the_device_half_again_as_often_as_round_robin(tmp_path):
    rates = compare(tmp_path)
    assert rates["cache_aware"] >= 1.5 * rates["round_robin"] > 0
