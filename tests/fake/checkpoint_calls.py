"""The fake driver's checkpoint. What would hang or break a real process is noted as a misuse."""

import os

from tests.fake.hardware import CARD_BYTES, Refusal

ILLEGAL_STATE, NOT_SUPPORTED = 401, 801


class CheckpointCalls:
    def refuse_if_locked(self, what):
        if self.checkpoint_state != "running":
            self.misuses.append(f"{what} would wait for good")
            os.write(2, f"{what} would wait for good\n".encode())
            raise RuntimeError(self.misuses[-1])

    def own_bytes(self, device):
        """While the process is on the host, a test may change `neighbours` without allocating."""
        if self.bytes_on_host is not None:
            return 0
        others = sum(self.neighbours.values()) if device == 0 else 0
        return sum(self.cards[device].taken.values()) - others

    def cuCheckpointProcessGetState(self, pid):
        return 0

    def cuCheckpointProcessLock(self, pid, arguments):
        self._go("running", "locked")

    def cuCheckpointProcessCheckpoint(self, pid, arguments):
        if self.managed:
            self.misuses.append("made a checkpoint of managed memory")
            raise Refusal(NOT_SUPPORTED)
        self._go("locked", "checkpointed")
        self.bytes_on_host = self.own_bytes(0) + self.own_bytes(1)

    def cuCheckpointProcessRestore(self, pid, arguments):
        if self.bytes_on_host + sum(self.neighbours.values()) > CARD_BYTES:
            self.misuses.append("restored onto a full card")
            raise MemoryError
        self._go("checkpointed", "locked")
        self.bytes_on_host = None

    def cuCheckpointProcessUnlock(self, pid, arguments):
        self._go("locked", "running")

    def _go(self, before, after):
        if self.checkpoint_state != before:
            raise Refusal(ILLEGAL_STATE)
        self.checkpoint_state = after
