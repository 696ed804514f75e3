"""Orders and answers cross every link in pieces, each of which takes about a second.

So a slow transfer can be told from a stalled one, and FLARE's heartbeats pass between the pieces.
"""

PIECE_SECONDS = 1.0
FIRST_PIECE = 64 << 10
SMALLEST_PIECE = 16 << 10
LARGEST_PIECE = 512 << 10
"""It must still arrive in time if a fast link has just become slow."""
GROWTH = 4
"""A piece is at most this many times the one before, since a short burst may flatter a link."""
MAX_BYTES = 1 << 30
"""The largest order or answer that is carried at all. Those who read them allow less."""


class Pace:
    """The size of piece that suits one direction of one link."""

    def __init__(self) -> None:
        self.size = FIRST_PIECE

    def record(self, size: int, seconds: float) -> None:
        """Adapt to the time that a piece took. A short piece that was quick changes nothing."""
        suitable = size * PIECE_SECONDS / max(seconds, PIECE_SECONDS / GROWTH)
        if suitable > self.size or seconds > PIECE_SECONDS:
            self.size = int(min(max(suitable, SMALLEST_PIECE), LARGEST_PIECE))

    def record_loss(self) -> None:
        """Go back to a small size, since a piece may have been too large to arrive in time."""
        self.size = min(self.size, FIRST_PIECE)


class Parcel:
    """An order or an answer that is arriving.

    Attributes:
        size: Its whole size, which is None until the first piece has come.
        content: The bytes that have come so far.
    """

    def __init__(self) -> None:
        self.size: int | None = None
        self.content = bytearray()

    @property
    def is_whole(self) -> bool:
        """Whether all of it has come."""
        return len(self.content) == self.size

    def add(self, size: object, offset: int, piece: object) -> None:
        """Add the piece that starts at `offset`. One that is sent again does no harm.

        Args:
            size: The whole size, as the sender states it with every piece.
            offset: Where the piece belongs.
            piece: Its bytes.

        Raises:
            ValueError: If the piece does not fit, or is not what it should be.
        """
        if not isinstance(size, int) or not isinstance(piece, bytes):
            raise ValueError("a piece is malformed")
        if size > MAX_BYTES or self.size not in (None, size):
            raise ValueError("a message is too large, or has changed its size")
        if not 0 <= offset <= len(self.content) or offset + len(piece) > size:
            raise ValueError("a piece is out of place")
        self.size = size
        self.content += piece[len(self.content) - offset :]
