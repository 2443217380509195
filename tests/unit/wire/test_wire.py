"""The link's protocol, with no sockets."""

import base64
import json
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from raykernels.node.supervisor.spill import DiskSpill
from raykernels.wire import codec, frames, jupyter
from raykernels.wire.calls import ProtocolError, encode
from raykernels.wire.codec import Reader, Writer, zstd
from raykernels.wire.history import MAX_CELL, History, shortened
from raykernels.wire.journal import BLOCK, KEPT_TOTAL, Journal
from raykernels.wire.session import BATCH_TIME, Channel, Ledger, Session

quick = settings(derandomize=True, deadline=None, max_examples=60, database=None)


def picture(seed, size=3000, tail=b""):
    return b'{"image/png": "' + base64.b64encode(random.Random(seed).randbytes(size)) + tail + b'"}'


parts = st.lists(
    st.binary(max_size=200)
    | st.builds(picture, st.integers(), st.integers(380, 2000), st.sampled_from([b"", b"A", b"=\\n"])),
    min_size=1,
    max_size=6,
)


def plain(message):
    return [bytes(part) for part in message]


@quick
@given(st.lists(parts, max_size=8), st.sampled_from([1, 7, 1000, codec.MAX_PIECE]))
def test_messages_survive_any_cutting(messages, limit):
    writer, reader, received = Writer(), Reader(), []
    for message in messages:
        writer.add(message)
    while writer.queued:
        piece, compressed, _ = writer.take(limit)
        received += reader.feed(reader.expand(piece) if compressed else piece)
    assert [plain(message) for _, message in received] == messages


class Pair:
    """Two ends, and the frames between them."""

    def __init__(self):
        self.ledgers, self.now = [Ledger(), Ledger()], 0.0
        self.received, self.bytes = [[], []], 0
        self.connect()

    def connect(self):
        self.sessions = [Session(self.ledgers[side], dict(self.ledgers[1 - side].received)) for side in (0, 1)]
        self.flying = [[], []]

    def send(self, side):
        self.flying[side] += self.sessions[side].frames(self.now)

    def deliver(self, side, count=10**9):
        arrived, self.flying[side] = self.flying[side][:count], self.flying[side][count:]
        for frame in arrived:
            self.bytes += len(frame)
            self.received[1 - side] += self.sessions[1 - side].receive(frame, self.now)
        self.ledgers[1 - side].trim()

    def settle(self):
        for _ in range(10_000):
            self.now += 1
            self.send(0), self.send(1)
            if not any(self.flying) and not any(session.deadline() for session in self.sessions):
                return
            self.deliver(0), self.deliver(1)
        raise AssertionError("it never settled")

    def append(self, channel, message, side=0, **options):
        self.ledgers[side].journals[channel].append(message, **options)


@pytest.mark.parametrize("seed", range(25))
def test_exactly_once_and_in_order_through_cuts(seed):
    chance, pair, sent = random.Random(seed), Pair(), [[], []]
    for step in range(300):
        side, action = chance.randrange(2), chance.random()
        pair.now += chance.random() / 50
        if action < 0.4:
            channel = chance.choice(list(Channel))
            message = [b"%d" % step, chance.randbytes(chance.choice([0, 10, 5000, 200_000]))]
            pair.append(channel, message, side, bulk=channel == Channel.IOPUB and chance.random() < 0.8)
            sent[side].append((channel, message))
        elif action < 0.7:
            pair.send(side)
        elif action < 0.95:
            pair.deliver(side, chance.randrange(5))
        else:
            pair.connect()
    pair.settle()
    for side in (0, 1):
        for channel in Channel:
            got = [plain(d.parts) for d in pair.received[1 - side] if d.channel == channel]
            assert got == [message for on, message in sent[side] if on == channel]
        assert pair.ledgers[side].journals[Channel.SHELL].in_memory == 0


def test_base64_travels_as_binary_and_repeats_are_free():
    pair = Pair()
    pair.append(Channel.IOPUB, [picture(1, 90_000)])
    pair.settle()
    once = pair.bytes
    for _ in range(9):
        pair.append(Channel.IOPUB, [picture(1, 90_000)])
    pair.settle()
    assert once < 91_000 and pair.bytes - once < 5000


def test_a_burst_is_batched_but_a_lone_message_and_a_cells_end_are_not():
    pair = Pair()

    def arrives(message, **options):
        pair.append(Channel.IOPUB, [message], **options)
        pair.send(0), pair.deliver(0)
        return [plain(delivery.parts)[0] for delivery in pair.received[1]]

    assert arrives(b"lone", bulk=True) == [b"lone"]
    assert arrives(b"second", bulk=True) == [b"lone"]
    assert 0 < pair.sessions[0].deadline() <= BATCH_TIME
    assert arrives(b"idle") == [b"lone", b"second", b"idle"]


def test_control_never_waits_behind_output_and_a_reply_does_until_interrupted():
    pair = Pair()
    pair.append(Channel.IOPUB, [random.Random(0).randbytes(20 * 2**20)])
    pair.append(Channel.SHELL, [b"reply"], after=pair.ledgers[0].journals[Channel.IOPUB].end)
    pair.append(Channel.CONTROL, [b"urgent"])
    pair.send(0), pair.deliver(0)
    assert [delivery.channel for delivery in pair.received[1]] == [Channel.CONTROL] and pair.bytes < 2**20
    pair.ledgers[0].overtake = pair.ledgers[0].journals[Channel.SHELL].end
    pair.send(0), pair.deliver(0)
    assert [delivery.channel for delivery in pair.received[1]] == [Channel.CONTROL, Channel.SHELL]


@pytest.mark.parametrize("disk", [0, 2**20, 2**30])
def test_the_journal_keeps_to_its_caps_and_says_what_it_dropped(disk):
    pair, memory = Pair(), 2**20
    journal = pair.ledgers[0].journals[Channel.IOPUB] = Journal(DiskSpill(), memory, disk)
    pair.connect()
    lines = [[b"%08d" % number + b"." * 990] for number in range(8000)]
    for number, line in enumerate(lines):
        journal.append(line, bulk=number % 1000 != 500)
        assert journal.in_memory < memory + 3 * BLOCK and journal.on_disk <= disk
    pair.settle()
    got = [plain(delivery.parts) for delivery in pair.received[1]]
    assert got == sorted(got) and (got[0], got[-1]) == (lines[0], lines[-1])
    assert all(line in got for line in lines[500::1000])
    assert sum(delivery.dropped for delivery in pair.received[1]) == (len(lines) - len(got)) * 999
    assert (got == lines) == (disk == 2**30)


def test_a_flood_of_messages_that_may_not_be_dropped_is_bounded_too():
    journal = Journal(DiskSpill(), 0, 0)
    for _ in range(20_000):
        journal.append([b"." * 1000])
    assert sum(entry.end - entry.start for block in journal.blocks() for entry in block) < KEPT_TOTAL + 2 * BLOCK


def record(tag, body):
    return bytes([tag]) + len(body).to_bytes(3, "big") + body


def header(dropped, segments):
    return len(data := encode((dropped, segments))).to_bytes(4, "big") + data


@pytest.mark.parametrize(
    ("frame", "words"),
    [
        (b"", "truncated"),
        (b"\1" + record(0x40, b""), "out of order"),
        (b"\0" + record(0x13, b"abcdef")[:-1], "truncated record"),
        (b"\0" + record(0xF0, b""), "no known kind"),
        (b"\0" + record(0x03, b"not zstd"), "does not decompress"),
        (b"\0" + record(0x03, zstd.compress(bytes(2**27))), "more than"),
        (b"\0" + record(0x13, header(0, [2**40 << 2])), "a message of more than"),
        (b"\0" + record(0x13, header(0, [-4])), "no sense"),
        (b"\0" + record(0x13, b"\xff\xff\xff\xff"), "oversized"),
        (b"\0" + record(0x23, b"\1" + bytes(8)), "never sent"),
        (b"\0" + record(0x13, b"") * 1000, "window"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_frames_are_refused(frame, words):
    with pytest.raises(ProtocolError, match=words):
        Session(Ledger(), {}).receive(frame, 0)


def test_fuzzed_frames_raise_nothing_but_protocol_errors():
    chance, pair, refused = random.Random(1), Pair(), 0
    for channel in Channel:
        pair.append(channel, [b"", picture(channel, 600), b"text" * 50])
    pair.sessions[0].ping(0)
    seeds = [*pair.sessions[0].frames(0), b"\0" + record(0x13, header(0, [8, 14, 5]) + b"abcdef")]
    for _ in range(6000):
        frame = bytearray(chance.choice(seeds))
        for _ in range(chance.randint(1, 3)):
            at = int(len(frame) * chance.random() ** 3)
            frame[at : at + chance.choice([0, 1, 1, 1, 9])] = chance.randbytes(chance.choice([0, 1, 1, 1, 4]))
        ledger = Ledger()
        try:
            Session(ledger, {}).receive(bytes(frame), 0)
        except ProtocolError:
            refused += 1
            assert not any(ledger.received.values())
    assert 1000 < refused < 6000


@pytest.mark.parametrize(("theirs", "advice"), [(99, "Upgrade the cluster"), (0, "Upgrade raykernels on this machine")])
def test_a_version_that_cannot_be_spoken_is_refused_in_words(theirs, advice):
    assert advice in frames.agree(frames.Hello((theirs,), "9.9"), "0.1").reason
    assert frames.agree(frames.Hello((theirs, 1)), "0.1") == 1


def test_signatures_are_jupyters_and_forgeries_are_dropped():
    from jupyter_client.session import Session as JupyterSession

    theirs, ours = JupyterSession(key=b"key"), jupyter.Signer(b"key")
    sent = theirs.serialize(theirs.msg("execute_request", {"code": "1"}), ident=[b"who"])
    message = ours.open(sent)
    assert ours.seal(message, jupyter.identities_of(message)) == sent
    assert ours.open([*sent[:-1], b'{"code": "2"}']) is None and ours.open(sent[:3]) is None


def test_history_keeps_the_end_of_a_flood():
    author, history = jupyter.Author(str), History()
    parent = author.write("execute_request", {})[jupyter.HEADER]
    history.add("execute_input", author.write("execute_input", {"code": "flood()"}, parent))
    for number in range(6000):
        history.add("stream", author.write("stream", {"name": "stdout", "text": f"{number:1000}\n"}, parent))
    [cell] = History(history.cells()).cells()
    assert cell.code == "flood()" and cell.outputs[0]["text"].endswith(" 5999\n") and cell.cut > 3 * 2**20
    assert len(json.dumps(cell.outputs)) < 1.1 * MAX_CELL


def test_a_full_history_marks_the_cells_whose_outputs_it_has_dropped_and_an_answer_fits_in_a_frame():
    author, history = jupyter.Author(str), History()
    for number in range(30):
        parent = author.write("execute_request", {})[jupyter.HEADER]
        history.add("execute_input", author.write("execute_input", {"code": str(number)}, parent), f"cell-{number}")
        history.add("display_data", author.write("display_data", {"data": {"image/png": "x" * 2**20}}, parent))
    history.finish_all(5)
    cells = History(history.cells()).cells()
    assert [(cell.cell_id, cell.ended) for cell in cells] == [(f"cell-{number}", 5) for number in range(30)]
    assert [(len(cell.outputs), cell.cut // 2**20) for cell in cells] == [(0, 1)] * 15 + [(1, 0)] * 15
    assert [(len(cell.outputs), cell.cut // 2**20) for cell in shortened(cells)] == [(0, 1)] * 28 + [(1, 0)] * 2


def test_a_cell_that_killed_its_process_at_once_is_in_the_history():
    history, author = History(), jupyter.Author(lambda: "")
    for content in ({"code": "hidden", "silent": True}, {"code": "fatal"}):
        request = author.write("execute_request", content)
        history.add_fatal(request)
        history.add_fatal(request)
    assert [cell.code for cell in history.cells()] == ["fatal"]
