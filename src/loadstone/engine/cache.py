"""Gives sequences their pages in every cache group, and finds the prefixes that are already there."""

import hashlib
from collections.abc import Iterator

from loadstone.engine.pages import PagePool
from loadstone.engine.sequence import Sequence
from loadstone.model.step import PAGE_TOKENS


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


class Cache:
    def __init__(self, pools: list[PagePool], reuse_prefixes: bool) -> None:
        self.pools = pools
        self._reuse_prefixes = reuse_prefixes

    def reusable_pages(self, sequence: Sequence) -> int:
        """How many pages all groups can resume from. A position whose logits are needed must be computed."""
        count = 0
        for key in self.keys(sequence, 0, sequence.next_output):
            if any(pool.find(key) is None for pool in self.pools):
                break
            count += 1
        return count

    def admit(self, sequence: Sequence, reused: int) -> bool:
        """Hold pages for all of the sequence's tokens, the first `reused` of them cached, or else hold none."""
        tables = [
            [page for key in sequence.page_keys[:reused] if (page := p.find(key)) is not None] for p in self.pools
        ]
        for pool, table in zip(self.pools, tables, strict=True):
            if pages_for(sequence.length) - reused + sum(map(pool.is_idle, table)) > pool.free:
                return False
        for pool, table in zip(self.pools, tables, strict=True):
            for page in table:
                pool.share(page)
        sequence.page_tables, sequence.computed = tables, reused * PAGE_TOKENS
        return self.grow(sequence)

    def grow(self, sequence: Sequence) -> bool:
        """Hold pages for the tokens that the sequence has gained, if there are enough."""
        lacking = pages_for(sequence.length) - len(sequence.page_tables[0])
        if not lacking:
            return True
        if any(pool.free < lacking for pool in self.pools):
            return False
        for pool, table in zip(self.pools, sequence.page_tables, strict=True):
            table.extend(pool.take() for _ in range(lacking))
        return True

    def advance(self, sequence: Sequence, tokens: int) -> None:
        """Note that more tokens were computed, and publish the pages that they filled."""
        start = sequence.computed
        sequence.computed += tokens
        for index, key in enumerate(self.keys(sequence, start, sequence.computed), start // PAGE_TOKENS):
            for pool, table in zip(self.pools, sequence.page_tables, strict=True):
                pool.publish(table[index], key)

    def release(self, sequence: Sequence) -> None:
        for pool, table in zip(self.pools, sequence.page_tables, strict=False):
            for page in reversed(table):  # A prefix is useless without its start, so its end is evicted first.
                pool.release(page)
        sequence.page_tables, sequence.computed = [], 0

    def keys(self, sequence: Sequence, start: int, end: int) -> Iterator[bytes]:
        """The keys of the pages that tokens `start` to `end` complete.

        A key stands for the whole prefix. It is a cryptographic hash, since a collision would be a wrong answer.
        """
        known = sequence.page_keys
        for index in range(start // PAGE_TOKENS, end // PAGE_TOKENS if self._reuse_prefixes else 0):
            while len(known) <= index:
                page = sequence.tokens[len(known) * PAGE_TOKENS :][:PAGE_TOKENS]
                known.append(hashlib.sha256((known[-1] if known else b"") + page.tobytes()).digest())
            yield known[index]
