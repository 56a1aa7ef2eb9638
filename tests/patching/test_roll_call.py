"""The roll call among simulated ranks, which take turns on one store by a simulated clock."""

import heapq
import random
from types import SimpleNamespace

import pytest
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st

from mcore_gradfix.patching import agreement, roll_call, store

from .stores import Failing, NpuStore

SOUND, OTHER = ["a_patch", "guard=warn"], ["a_patch"]


class Job:
    """`choices[rank]` is `None` for a rank that never called `apply()`."""

    def __init__(self, monkeypatch, choices, shared=None, store_of=lambda rank, shared: shared):
        self.now, self.rank = 0.0, 0
        self.store = NpuStore() if shared is None else shared
        self._stores = [store_of(rank, self.store) for rank in range(len(choices))]
        monkeypatch.setattr(roll_call, "time", SimpleNamespace(monotonic=lambda: self.now))
        monkeypatch.setattr(agreement, "_rank", lambda: self.rank)
        monkeypatch.setattr(store, "default_store", lambda: self._stores[self.rank])
        self._choices = {rank: own for rank, own in enumerate(choices) if own}
        for rank, own in self._choices.items():
            store.Store(self.store).write(agreement._key(rank), {"choices": own})

    def call(self, step=1, late=lambda rank: 0.0, killed_at=None):
        """Each patched rank's refusal. A job that is killed leaves its keys as they are."""
        ranks, found, start = range(len(self._stores)), {}, self.now
        turns = [
            (start + late(rank), rank, agreement.attend(ranks, f"step {step}", own))
            for rank, own in self._choices.items()
        ]
        heapq.heapify(turns)
        while turns and (killed_at is None or turns[0][0] - start < killed_at):
            self.now, self.rank, attendance = heapq.heappop(turns)
            try:
                heapq.heappush(turns, (self.now + next(attendance), self.rank, attendance))
            except StopIteration as end:
                found[self.rank] = end.value
        self._stores, stores = [Failing(None)] * len(ranks), self._stores
        for *_, attendance in turns:
            attendance.close()
        self._stores = stores
        return found

    @property
    def keys_of_calls(self):
        return [key for key in self.store.keys if "/rank/" not in key]


def with_one_odd_rank(size, odd):
    return {
        "all alike": [SOUND] * size,
        "the first differs": [OTHER, *[SOUND] * (size - 1)],
        "the last differs": [*[SOUND] * (size - 1), OTHER],
        "one is unpatched": [None if rank == size // 2 else SOUND for rank in range(size)],
    }[odd]


@pytest.mark.parametrize(
    "odd", ["all alike", "the first differs", "the last differs", "one is unpatched"]
)
def test_requests_grow_no_faster_than_the_job_and_no_key_is_left(odd, monkeypatch):
    for_each_rank = {}
    for size in (256, 1024, 4096):
        job = Job(monkeypatch, with_one_odd_rank(size, odd))
        job.store.requests.clear()
        refusals = job.call()
        for_each_rank[size] = job.store.requests.total() / size
        assert {bool(each and each.ranks_differ) for each in refusals.values()} == {
            odd != "all alike"
        }
        assert job.keys_of_calls == []
        assert len(job.store.keys) <= size
    assert for_each_rank[4096] <= for_each_rank[1024] <= for_each_rank[256]
    assert for_each_rank[4096] < (12 if odd == "all alike" else 40)


def test_many_calls_leave_no_key(monkeypatch):
    job = Job(monkeypatch, [SOUND] * 8)
    for step in range(50):
        assert not any(job.call(step).values())
    assert job.keys_of_calls == []


def test_a_rank_that_comes_after_the_verdict_gets_the_same_one(monkeypatch):
    job = Job(monkeypatch, [SOUND, SOUND, SOUND, OTHER])
    refusals = job.call(late=lambda rank: 12.0 * (rank == 1))
    assert {refusals[rank] for rank in range(3)} == {
        roll_call.Refusal("rank 3 differs in guard=warn", True)
    }


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(
    st.integers(2, 6),
    st.floats(0, 8),
    st.booleans(),
    st.booleans(),
    st.randoms(use_true_random=False),
)
def test_nothing_that_a_killed_attempt_left_decides_the_next(
    size, killed_at, was_sound, is_sound, rng
):
    def choices(sound):
        return with_one_odd_rank(size, "all alike" if sound else "the last differs")

    with pytest.MonkeyPatch.context() as monkeypatch:
        before = Job(monkeypatch, choices(was_sound))
        before.call(late=lambda _: rng.uniform(0, 3), killed_at=killed_at)
        after = Job(monkeypatch, choices(is_sound), before.store)
        refusals = after.call(late=lambda _: rng.uniform(0, 3))
    assert {each is None for each in refusals.values()} == {is_sound}


@pytest.mark.parametrize("failing", range(3))
def test_ranks_decide_as_one_whenever_one_ranks_store_fails(failing, monkeypatch):
    outcomes = set()
    for after in range(40):
        rng = random.Random(after)
        job = Job(
            monkeypatch,
            [SOUND] * 3,
            store_of=lambda rank, shared, after=after: (
                Failing(shared, after=after) if rank == failing else shared
            ),
        )
        refusals = job.call(late=lambda _, rng=rng: rng.uniform(0, 0.005)).values()
        (goes_ahead,) = {each is None for each in refusals}
        assert not any(each and each.ranks_differ for each in refusals)
        outcomes.add(goes_ahead)
    assert outcomes == {False, True}


@pytest.mark.parametrize("kind", ["TCPStore", "FileStore", "HashStore"])
def test_torchs_own_stores_serve_a_call_and_keep_no_key_of_it(kind, monkeypatch, tmp_path):
    real = {
        "TCPStore": lambda: dist.TCPStore("127.0.0.1", 0, is_master=True),
        "FileStore": lambda: dist.FileStore(str(tmp_path / "store")),
        "HashStore": dist.HashStore,
    }[kind]()
    job = Job(monkeypatch, [SOUND] * 3, dist.PrefixStore("job", real))
    before = real.num_keys()
    assert job.call() == dict.fromkeys(range(3))
    assert store.Store(real).read("absent") is None
    assert real.num_keys() == before
