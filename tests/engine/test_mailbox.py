"""Actors are woken one at a time, and still never wait for each other."""

import queue
import threading

import pytest

from anvil.actors.messages import Cancel
from anvil.actors.system import Behavior
from anvil.actors.threads import Mailbox, ThreadedActorSystem, WakeLine
from tests.support.waiting import eventually


class Doing(Behavior):
    def __init__(self, receive):
        self.receive = receive


@pytest.fixture
def spawn(event_loop):
    system = ThreadedActorSystem(event_loop.later)
    yield lambda receive: system.spawn(lambda _: Doing(receive))
    system.close(10)


def test_actors_that_block_hold_up_no_other(spawn):
    barrier = threading.Barrier(51, timeout=60)
    blockers = [spawn(lambda _: barrier.wait()) for _ in range(50)]
    spawn(lambda _: [blocker.tell("wait") for blocker in blockers]).tell("go")
    assert barrier.wait() in range(51)


def test_no_message_is_lost_in_a_busy_ring(spawn):
    arrived, ring = queue.SimpleQueue(), []

    def pass_on(message):
        name, hops = message
        return ring[(name + hops) % len(ring)].tell((name, hops - 1)) if hops else arrived.put(name)

    ring += [spawn(pass_on) for _ in range(30)]
    for name in range(20):
        ring[name].tell((name, 500))
    assert sorted(arrived.get(timeout=60) for _ in range(20)) == list(range(20))


def test_a_cancel_and_what_follows_from_it_go_to_the_front(spawn, monkeypatch):
    joined = {}
    join = WakeLine.join

    def noting(line, mailbox, *, in_front):
        joined[mailbox] = in_front
        join(line, mailbox, in_front=in_front)

    def hop_goes_first(message):
        last = spawn(lambda _: None)
        mailbox: Mailbox = last.actor_inbox
        eventually(lambda: mailbox._is_asleep)
        spawn(lambda _: last.tell("passed on")).tell(message)
        eventually(lambda: mailbox in joined)
        return joined[mailbox]

    monkeypatch.setattr(WakeLine, "join", noting)
    assert (hop_goes_first(Cancel()), hop_goes_first("anything else")) == (True, False)
