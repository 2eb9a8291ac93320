from kvrelay.shared.worker.front_doors import FrontDoors
from kvrelay.v1.worker_pb2 import WatchRequest

MISFIT = WatchRequest(refusal="another tokenizer", is_misfit=True)


def test_a_worker_is_rejected_only_while_every_front_door_finds_it_a_misfit(caplog):
    doors = FrontDoors()
    with doors.watching("first") as first:
        first(MISFIT)
        first(MISFIT)
        assert "another tokenizer" in doors.rejection
        with doors.watching("second") as second:
            second(WatchRequest())
            assert (len(doors), doors.rejection) == (2, "")
        assert doors.rejection
    assert (len(doors), doors.rejection) == (0, "")
    assert [record.fields for record in caplog.records] == [{"front_door": "first", "reason": "another tokenizer"}]


def test_a_worker_with_new_weights_stays_ready_and_says_that_it_is_refused(caplog):
    doors = FrontDoors()
    with doors.watching("door") as record:
        record(WatchRequest(refusal="model_digest differs"))
        assert not doors.rejection
    assert caplog.messages == ["a front door refuses this worker"]
