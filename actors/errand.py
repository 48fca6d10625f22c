"""An actor that does one slow thing for a session, which must not."""

from __future__ import annotations

from actors.effects import Offload
from actors.errors import explain
from actors.messages import ErrandDone
from actors.ports import Address, Behavior


class Errand(Behavior):
    def __init__(self, session: Address) -> None:
        self._session = session

    def receive(self, message: object) -> None:
        assert isinstance(message, Offload)
        try:
            done = ErrandDone(message, message.work())
        except BaseException as error:
            done = ErrandDone(message, error=explain(error))
        self._session.tell(done)
