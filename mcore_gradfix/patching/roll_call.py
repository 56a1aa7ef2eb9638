"""Have some ranks decide as one whether they are all here, with no collective, which could hang.

The first rank opens a call under a name that was never used, and alone can declare it complete.
So nothing that an earlier attempt of the job left in the store can pass for an answer.

A complete call ends in a vote. A rank whose store fails before its vote stays out, and so do the
others, who miss that vote. One whose store fails later goes ahead, as the others do.

Each rank asks about the call and about two other ranks, however many there are, and the last to
leave deletes the keys.
"""

import contextlib
import os
import time
from collections.abc import Callable, Generator, Sequence
from typing import Any, NamedTuple

from .store import Store, StoreError

_OPEN, _VOTE, _GO = "open", "vote", "go"
_POLLS_A_SECOND = 4096  # of all the ranks together
_LONGEST_PAUSE_OF_A_FEW = 0.05


class Refusal(NamedTuple):
    why: str
    ranks_differ: bool = False
    """If not, a rank was slow or the store failed, and the job may well be sound."""
    store_failed: bool = False
    """On this rank."""
    is_veto: bool = False


class RollCall:
    """`difference(rank)` says how that rank is set up otherwise than this one, if it is.

    A difference has to last for `grace` seconds, and other ranks get `patience` seconds to come.
    `veto()` is asked once all are here, and any rank's answer refuses the call for all.
    """

    def __init__(
        self,
        store: Store,
        name: str,
        ranks: Sequence[int],
        rank: int,
        difference: Callable[[int], str | None],
        grace: float,
        patience: float,
        veto: Callable[[], str | None] = lambda: None,
    ) -> None:
        self._veto = veto
        self.refusal: Refusal | None = None
        self._store, self._name, self._size = store, f"call/{name}", len(ranks)
        self._first, self._next = ranks[0], ranks[(ranks.index(rank) + 1) % len(ranks)]
        self._leads = rank == self._first
        self._difference, self._grace, self._patience = difference, grace, patience
        self._call: str | None = None
        self._has_voted = False
        self._start = self._last_alike = time.monotonic()

    def pauses(self) -> Generator[float, None, None]:
        """Holds the call, and yields the seconds to sleep meanwhile. `refusal` has the result."""
        try:
            if self._leads:
                self._open()
            while (state := self._poll()) == _OPEN:
                yield self._pause()
            self._start = time.monotonic()
            if state == _VOTE and (why := self._veto()):
                state = self._decide(_VOTE, Refusal(why, is_veto=True))
            while state == _VOTE and (state := self._vote()) == _VOTE:
                yield self._pause()
            self.refusal = None if state == _GO else Refusal(*state)
        except StoreError as error:
            self.refusal = None if self._has_voted else Refusal(str(error), store_failed=True)
        finally:
            if self._leads:
                self._store.discard(self._name)
            with contextlib.suppress(StoreError):
                self._leave()

    def _pause(self) -> float:
        """Short at first, so that ranks in step are not held up."""
        longest = max(_LONGEST_PAUSE_OF_A_FEW, self._size / _POLLS_A_SECOND)
        return min(longest, max(longest / 64, (time.monotonic() - self._start) / 2))

    def _keys(self, call: str) -> tuple[str, str, str]:
        return f"{self._name}/{call}", f"{self._name}/{call}/present", f"{self._name}/{call}/votes"

    def _open(self) -> None:
        if abandoned := self._store.read(self._name):
            self._store.discard(*self._keys(abandoned))
        call = os.urandom(8).hex()
        self._store.write(self._keys(call)[0], _OPEN)
        self._join(call)
        self._store.write(self._name, call)

    def _join(self, call: str) -> None:
        self._store.add(self._keys(call)[1], 1)
        self._call = call

    def _leave(self) -> None:
        call, self._call = self._call, None
        if call and self._store.add(self._keys(call)[1], -1) <= 0:
            self._store.discard(*self._keys(call))

    def _poll(self) -> Any:
        """The state of the call, which is a refusal's fields if it has been refused."""
        if self._call is None:
            call = self._store.read(self._name)
            if not call or self._store.read(self._keys(call)[0]) != _OPEN:
                return self._objection(self._first) or _OPEN
            self._join(call)
        assert self._call is not None
        key, present, _ = self._keys(self._call)
        if self._leads and self._store.add(present, 0) >= self._size:
            return self._decide(_OPEN, _VOTE)
        state = self._store.read(key)
        if state is None:  # it was an earlier attempt's, or is over
            self._leave()
            return self._objection(self._first) or _OPEN
        # Going round the ranks, one that is here is followed by one that differs, if any does.
        if state == _OPEN and (refusal := self._objection(self._next)):
            return self._decide(_OPEN, refusal)
        return state

    def _objection(self, rank: int) -> Refusal | None:
        now = time.monotonic()
        if now - self._start < self._grace / 2:
            return None  # most calls are over by then, and spare the store this request
        if (difference := self._difference(rank)) is None:
            self._last_alike = now
        elif now - self._last_alike > self._grace:
            return Refusal(difference, ranks_differ=True)
        if now - self._start > self._patience:
            return Refusal(f"not all of {self._size} ranks came within {self._patience:g} s")
        return None

    def _vote(self) -> Any:
        assert self._call is not None
        key, _, votes = self._keys(self._call)
        count = self._store.add(votes, int(not self._has_voted))
        self._has_voted = True
        if count >= self._size:
            return self._decide(_VOTE, _GO)
        if time.monotonic() - self._start > self._patience:
            return self._decide(_VOTE, Refusal("a rank has lost touch with torch's store"))
        return self._store.read(key) or Refusal("the call was abandoned")

    def _decide(self, state: str, outcome: Any) -> Any:
        """The first rank to decide does so for all, so a timeout cannot split them."""
        assert self._call is not None
        return self._store.replace(self._keys(self._call)[0], state, outcome) or outcome
