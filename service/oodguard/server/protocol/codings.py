"""Undoing a body's or a part's Content-Encoding, a piece at a time."""

import asyncio
import zlib
from collections.abc import AsyncIterator, Callable

from oodguard.errors import UnsupportedEncodingError, UsageError

DEFLATED = ("gzip", "x-gzip", "deflate")
# Any other name is passed over: some clients put a character set in this header.
REFUSED = ("br", "zstd", "compress", "x-compress", "snappy", "lz4", "bzip2", "xz")
GZIP_START = b"\x1f\x8b"
PIECE_BYTES = 262_144
MOST_CODINGS, MOST_GZIP_MEMBERS = 2, 10_000


def decoded(
    chunks: AsyncIterator[bytes], header: str, count: Callable[[int], None]
) -> AsyncIterator[bytes]:
    """`count` is told the size of each inflated piece, and raises to stop a decompression bomb."""
    names = [name.strip() for name in header.lower().split(",")]
    codings = [name for name in names if name in DEFLATED + REFUSED]
    if len(codings) > MOST_CODINGS or any(name in REFUSED for name in codings):
        raise UnsupportedEncodingError(
            f"The coding {header[:60]!r} is not supported; send it plain, or as gzip or deflate."
        )
    for name in reversed(codings):
        chunks = _inflated(chunks, name, count)
    return chunks


async def _inflated(
    chunks: AsyncIterator[bytes], name: str, count: Callable[[int], None]
) -> AsyncIterator[bytes]:
    inflater, pending, members = None, b"", 0
    try:
        async for chunk in chunks:
            pending += chunk
            while len(pending) >= (1 if inflater else len(GZIP_START)):
                if inflater is None:
                    if (members := members + 1) > MOST_GZIP_MEMBERS:
                        raise zlib.error("it has too many members")
                    inflater = zlib.decompressobj(_window_bits(pending, name))
                while True:
                    piece = inflater.decompress(pending, PIECE_BYTES)
                    pending = inflater.unused_data if inflater.eof else inflater.unconsumed_tail
                    count(len(piece))
                    yield piece
                    await asyncio.sleep(0)  # A small chunk may inflate to the whole limit.
                    if inflater.eof or len(piece) < PIECE_BYTES:
                        break
                inflater = None if inflater.eof else inflater
    except zlib.error as error:
        raise UsageError(f"The upload is marked as {name}, but is not: {error}.") from error
    if inflater or pending:
        raise UsageError(f"The upload's {name} stream is cut short.")


def _window_bits(start: bytes, name: str) -> int:
    """`deflate` means zlib's format, but .NET and PHP send the bare stream under that name."""
    if name != "deflate" or start.startswith(GZIP_START):
        return 16 + zlib.MAX_WBITS
    has_header = start[0] & 0xF == zlib.DEFLATED and int.from_bytes(start[:2]) % 31 == 0
    return zlib.MAX_WBITS if has_header else -zlib.MAX_WBITS
