"""Orders and answers travel in pieces. The clock here is simulated, and so are the links."""

import random
import threading
from types import SimpleNamespace

import pytest

pytest.importorskip("nvflare")

from fedkin_pipelines.network import courier, pieces, relay
from fedkin_pipelines.network.courier import ANSWER, ORDER, Courier, SiteLink
from fedkin_pipelines.network.delivery import Delivery, HubLink

MEGABYTE = random.Random(0).randbytes(1_000_000)


@pytest.fixture(autouse=True)
def reversing_site(monkeypatch):
    monkeypatch.setattr(relay, "_hand_over", lambda order: bytes(order[::-1]))
    monkeypatch.setattr(courier, "RETRY_SECONDS", 0)


def ask_door(door, topic, request):
    reply = {ORDER: door._take_piece, ANSWER: door._give_piece}[topic](topic, request, None)
    return reply if reply.get_return_code() == "OK" else None


class Line:
    """A link to a real `Door`. `tamper(number, reply)` returns the reply that arrives, or None if that is lost."""

    def __init__(self, bytes_a_second=125_000, tamper=lambda number, reply: reply):
        self.door = relay.Door()
        self.rate = bytes_a_second
        self.tamper = tamper
        self.durations = []

    def ask(self, topic, request):
        reply = ask_door(self.door, topic, request)
        size = len(request.get("piece", b"")) + len(reply.get("piece", b""))
        reply = self.tamper(len(self.durations), reply)
        self.durations.append(0.02 + size / self.rate if reply is not None else 2)
        return reply

    def carry(self, order, patience=5):
        carrier = Courier(SiteLink(self.ask), order, patience, lambda: None, clock=lambda: sum(self.durations))
        carrier.run()
        return None if carrier.has_failed else carrier.answer.content


@pytest.mark.parametrize("bytes_a_second", [20_000, 125_000])
def test_a_transfer_far_longer_than_the_deadline_arrives(bytes_a_second):
    line = Line(bytes_a_second)
    assert line.carry(MEGABYTE * 5) == MEGABYTE[::-1] * 5
    assert sum(line.durations) > 80
    assert sorted(line.durations)[-4] < 1.1  # Only the first pieces in each direction are of an untried size.


def test_a_fast_link_gets_large_pieces():
    line = Line(10**8)
    assert line.carry(MEGABYTE * 5) and len(line.durations) < 28


def test_a_link_that_becomes_too_slow_for_its_pieces_gets_smaller_ones():
    def lose_large_pieces(number, reply):
        return None if number > 4 and len(reply.get("piece", b"")) > 100_000 else reply

    assert Line(10**8, lose_large_pieces).carry(MEGABYTE) == MEGABYTE[::-1]


def test_lost_pieces_are_sent_again():
    line = Line(tamper=lambda number, reply: None if number % 3 == 0 else reply)
    assert line.carry(MEGABYTE) == MEGABYTE[::-1]


@pytest.mark.parametrize("last", [3, 12])
def test_a_stalled_transfer_times_out(last):
    line = Line(tamper=lambda number, reply: reply if number <= last else None)
    assert line.carry(MEGABYTE) is None
    assert sum(line.durations[last + 1 :]) == 6


@pytest.mark.parametrize(
    "change", [{"piece": b"x"}, {"piece": "text"}, {"size": None}, {"size": 5}, {"size": pieces.MAX_BYTES + 1}]
)
def test_a_malformed_piece_fails_at_once(change):
    line = Line(tamper=lambda _, reply: reply | change if "piece" in reply else reply)
    assert line.carry(MEGABYTE[:1000]) is None and len(line.durations) == 2


def test_a_site_runs_only_the_latest_order_and_only_once(monkeypatch):
    has_begun = threading.Event()
    may_finish = threading.Event()
    orders = []

    def work(order):
        orders.append(bytes(order))
        has_begun.set()
        may_finish.wait()
        return bytes(order)

    def send(number):
        return ask_door(door, ORDER, {"number": number, "size": 1, "offset": 0, "piece": b"%d" % number})

    monkeypatch.setattr(relay, "_hand_over", work)
    door = relay.Door()
    send(1)
    has_begun.wait()
    accepted = [send(number) is not None for number in (2, 3, 3, 2)]
    may_finish.set()
    assert accepted == [True, True, True, False]
    assert ask_door(door, ANSWER, {"number": 3, "offset": 0, "limit": 9})["piece"] == b"3"
    assert orders == [b"1", b"3"]


@pytest.fixture
def hub_link():
    """The analyst's link to a real `Hub`, behind which all sites but `gone` answer."""
    doors = {"north": relay.Door(), "south": relay.Door()}
    commands = {}
    hub = relay.Hub()
    hub.start_controller(SimpleNamespace(get_engine=lambda: SimpleNamespace(register_app_command=commands.setdefault)))
    hub._ask_site = lambda site, topic, request: ask_door(doors[site], topic, request) if site in doors else None
    yield HubLink(lambda request: commands["exchange"]("exchange", request, None))
    hub.stop_controller(None)


def deliver(link, orders, seconds=60):
    delivery = Delivery(link, orders, seconds)
    steps = 0
    while delivery.awaited:
        delivery.step()
        steps += 1
    return delivery.answers, steps


def test_the_analysts_link_carries_pieces_too(hub_link):
    assert deliver(hub_link, {"north": b"ab", "south": b""}) == ({"north": b"ba", "south": b""}, 1)
    answers, steps = deliver(hub_link, {"north": MEGABYTE * 3, "south": MEGABYTE[:70_000]})
    assert answers == {"north": MEGABYTE[::-1] * 3, "south": MEGABYTE[:70_000][::-1]}
    assert steps >= 6


def test_the_analyst_stops_waiting_for_a_silent_site(hub_link):
    assert deliver(hub_link, {"gone": b"ab"}, seconds=0.01)[0] == {}
