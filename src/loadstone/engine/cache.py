"""Gives sequences their pages in every cache group, and finds the prefixes that are already there."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import takewhile

from loadstone.cluster.lanes import PagePairs
from loadstone.engine.pages import PagePool
from loadstone.engine.sequence import Sequence
from loadstone.model.spec import CacheGroup
from loadstone.model.step import NO_PAGE, PAGE_TOKENS, first_page_seen, pages_for

PAGES_PER_STATE = 16
"""A recurrent group's pages are large, and a sequence needs only its latest. It gets one for this many of others'."""
_MOST_STATES = 4
"""Where a piece starts and where it ends, and two snapshots between."""
_CHANGING_TOKENS = 8
"""A chat's next turn may differ in a prompt's last few tokens, such as those that open its thoughts."""


def most_pages(group: CacheGroup, step_tokens: int) -> int | None:
    """What one sequence can hold at a time: the window behind a step's tokens, and those, cut anywhere."""
    if group.recurrence:
        return _MOST_STATES
    return pages_for(group.window + step_tokens) + 1 if group.window else None


@dataclass(frozen=True)
class _Group:
    shape: CacheGroup
    pool: PagePool

    def needed(self, entries: int) -> int:
        """The pages for so many more entries of a table."""
        return min(entries, 1) if self.shape.recurrence else entries


class Cache:
    def __init__(self, groups: tuple[CacheGroup, ...], pools: list[PagePool], step_tokens: int, reuse: bool) -> None:
        self.pools = pools
        self._groups = [_Group(*each) for each in zip(groups, pools, strict=True)]
        self._step_tokens, self._reuse_prefixes = step_tokens, reuse
        self._has_windows = any(group.window for group in groups)
        self._has_states = any(group.recurrence for group in groups)

    def reusable_pages(self, sequence: Sequence) -> int:
        """The most pages that all groups can resume from. A position whose logits are needed must be computed."""
        groups = [group for group in self._groups if not group.shape.of_encoder]
        best, found_from = 0, [0] * len(groups)
        for count, key in enumerate(self.keys(sequence, 0, sequence.next_output), 1):
            for index, group in enumerate(groups):
                if group.pool.find(key) is None:
                    if not group.shape.window:
                        return best
                    found_from[index] = count
            needed_from = (first_page_seen(count * PAGE_TOKENS, group.shape.window) for group in groups)
            if all(found <= needed for found, needed in zip(found_from, needed_from, strict=True)):
                best = count
        return best

    @property
    def has_no_spare_state(self) -> bool:
        return any(group.shape.recurrence and not group.pool.free for group in self._groups)

    def admit(self, sequence: Sequence, reused: int, is_alone: bool) -> bool:
        """Hold the pages that the sequence needs for now, the first `reused` of them cached, or else hold none.

        A recurrent state takes a second page for the one step in which it leaves its first, so one is left for that.
        """
        tables = [self._cached_table(group, sequence, reused) for group in self._groups]
        for group, table in zip(self._groups, tables, strict=True):
            lacking = group.needed(self._wanted(group, sequence, reused * PAGE_TOKENS) - len(table))
            spare = group.shape.recurrence is not None and not is_alone
            if lacking + spare + sum(map(group.pool.is_idle, table)) > group.pool.free:
                return False
        for group, table in zip(self._groups, tables, strict=True):
            for page in table:
                if page != NO_PAGE:
                    group.pool.share(page)
            if group.shape.of_encoder:
                sequence.awaits_encoder = not table
        sequence.page_tables, sequence.computed, sequence.paged = tables, reused * PAGE_TOKENS, 0
        sequence.snapshots = self._snapshots(sequence, reused) if self._has_states and self._reuse_prefixes else ()
        return self.grow(sequence)

    def grow(self, sequence: Sequence) -> bool:
        """Hold pages for the tokens that the sequence has gained, if there are enough."""
        if sequence.length <= sequence.paged:
            return True
        held = self._held(sequence)
        lacking = [self._wanted(group, sequence, sequence.computed) - len(table) for group, table in held]
        if any(group.pool.free < group.needed(count) for group, count in zip(self._groups, lacking, strict=True)):
            return False
        for (group, table), count in zip(held, lacking, strict=True):
            pool, end = group.pool, len(table) + count
            for index in range(len(table), end):
                is_kept = (
                    not group.shape.recurrence or index == end - 1 or (index in sequence.snapshots and pool.free > 1)
                )
                table.append(pool.take() if is_kept else NO_PAGE)
        sequence.paged = PAGE_TOKENS * min(len(table) for group, table in held if not group.shape.of_encoder)
        return True

    def reserve(self, sequence: Sequence, end: int, spare: int = 0) -> bool:
        """Hold pages for tokens that it does not have yet, up to `end`, if `spare` are then left in each group."""
        held = [(group.pool, table) for group, table in self._held(sequence) if not group.shape.of_encoder]
        short = [(pool, table, count) for pool, table in held if (count := pages_for(end) - len(table)) > 0]
        if any(pool.free < count + spare for pool, _, count in short):
            return False
        for pool, table, count in short:
            table.extend(pool.take() for _ in range(count))
        sequence.paged = max(sequence.paged, PAGE_TOKENS * pages_for(end))
        return True

    def stop_at(self, sequence: Sequence, end: int) -> None:
        """Its next piece ends there, short of where `grow` has put the page for its recurrent state."""
        last = pages_for(end) - 1
        for group, table in self._held(sequence) if self._has_states else ():
            if group.shape.recurrence and table[last] == NO_PAGE:
                *snapshots, table[last] = (page for page in table[last:] if page != NO_PAGE)
                for page in snapshots:
                    group.pool.release(page)
                del table[last + 1 :]
                sequence.paged = min(sequence.paged, PAGE_TOKENS * len(table))

    def tables_up_to(self, sequence: Sequence, end: int) -> tuple[tuple[int, ...], ...]:
        pages, held = pages_for(end), zip(self._groups, sequence.page_tables, strict=True)
        return tuple([tuple(table if group.shape.of_encoder else table[:pages]) for group, table in held])

    def advance(self, sequence: Sequence, tokens: int) -> None:
        """Note that more tokens were computed: publish the pages that they filled, and drop those left behind."""
        start = sequence.computed
        sequence.computed += tokens
        if start % PAGE_TOKENS + tokens < PAGE_TOKENS and not (self._has_windows or sequence.awaits_encoder):
            return
        for group, table in self._held(sequence):
            if group.shape.of_encoder:
                filled = enumerate(self.encoder_keys(sequence) if sequence.awaits_encoder else ())
            else:
                filled = enumerate(self.keys(sequence, start, sequence.computed), start // PAGE_TOKENS)
            for index, key in filled:
                if table[index] != NO_PAGE:
                    group.pool.publish(table[index], key)
            window = group.shape.window
            for index in range(first_page_seen(start, window), first_page_seen(sequence.computed, window)):
                if table[index] == NO_PAGE:
                    continue
                if index in (sequence.snapshots if group.shape.recurrence else _ending_the_prompt(sequence, window)):
                    group.pool.release(table[index])
                else:
                    group.pool.leave_behind(table[index])
                table[index] = NO_PAGE
        sequence.awaits_encoder = False

    def release(self, sequence: Sequence) -> None:
        self.release_tables(sequence.page_tables)
        sequence.page_tables, sequence.computed = [], 0

    def release_tables(self, tables: list[list[int]]) -> None:
        for pool, table in zip(self.pools, tables, strict=False):
            for page in reversed(table):  # A prefix is useless without its start, so its end is evicted first.
                if page != NO_PAGE:
                    pool.release(page)

    def take_over(self, sequence: Sequence, spare: int) -> PagePairs | None:
        """Give pages here to a sequence that has its state in another cache, if `spare` are left in each group.

        Returns those to be copied, which leaves out what is here already. The caller releases the old tables.
        Recurrent states take turns with one spare page.
        """
        found = [self._found_here(group, sequence, table) for group, table in self._held(sequence)]
        for (group, table), here in zip(self._held(sequence), found, strict=True):
            lacking = len(table) - table.count(NO_PAGE) - len(here)
            if lacking + sum(map(group.pool.is_idle, here.values())) + group.needed(spare) > group.pool.free:
                return None
        tables, copies = [], []
        for (group, old), here in zip(self._held(sequence), found, strict=True):
            for page in here.values():
                group.pool.share(page)
            lacking_at = [index for index, page in enumerate(old) if page != NO_PAGE and index not in here]
            new = here | {index: group.pool.take() for index in lacking_at}
            tables.append([new.get(index, NO_PAGE) for index in range(len(old))])
            copies.append(tuple((old[index], new[index]) for index in lacking_at))
        sequence.page_tables = tables
        return tuple(copies)

    def publish(self, sequence: Sequence) -> None:
        """Offer all of its full pages to later sequences."""
        for group, table in self._held(sequence):
            for index, key in self._full_pages(group, sequence, table):
                group.pool.publish(table[index], key)

    def keys(self, sequence: Sequence, start: int, end: int) -> Iterator[bytes]:
        """The keys of the pages that tokens `start` to `end` complete.

        A key stands for the whole prefix. It is a cryptographic hash, since a collision would be a wrong answer.
        """
        known = sequence.page_keys
        for index in range(start // PAGE_TOKENS, end // PAGE_TOKENS if self._reuse_prefixes else 0):
            while len(known) <= index:
                page = sequence.tokens[len(known) * PAGE_TOKENS :][:PAGE_TOKENS]
                known.append(hashlib.sha256((known[-1] if known else _setting(sequence)) + page.tobytes()).digest())
            yield known[index]

    def encoder_keys(self, sequence: Sequence) -> list[bytes]:
        """Each of the encoder's pages depends on the whole prompt."""
        whole, pages = _setting(sequence), pages_for(len(sequence.encoder_tokens))
        return [whole + index.to_bytes(4) for index in range(pages if self._reuse_prefixes else 0)]

    def _held(self, sequence: Sequence) -> list[tuple[_Group, list[int]]]:
        return list(zip(self._groups, sequence.page_tables, strict=False))

    def _full_pages(self, group: _Group, sequence: Sequence, table: list[int]) -> Iterator[tuple[int, bytes]]:
        keys = self.encoder_keys(sequence) if group.shape.of_encoder else self.keys(sequence, 0, sequence.computed)
        return ((index, key) for index, key in enumerate(keys) if table[index] != NO_PAGE)

    def _found_here(self, group: _Group, sequence: Sequence, table: list[int]) -> dict[int, int]:
        pages = ((index, group.pool.find(key)) for index, key in self._full_pages(group, sequence, table))
        return {index: page for index, page in pages if page is not None}

    def _snapshots(self, sequence: Sequence, reused: int) -> tuple[int, ...]:
        """Where it resumed, where it parts from an earlier sequence, and shortly before its prompt's end."""
        whole = [group.pool for group in self._groups if not group.shape.window]
        keys = self.keys(sequence, reused * PAGE_TOKENS, sequence.length if whole else 0)
        shared = sum(1 for _ in takewhile(lambda key: all(pool.find(key) is not None for pool in whole), keys))
        return reused - 1, reused + shared - 1, (sequence.prompt_length - _CHANGING_TOKENS) // PAGE_TOKENS - 1

    def _cached_table(self, group: _Group, sequence: Sequence, reused: int) -> list[int]:
        first = first_page_seen(reused * PAGE_TOKENS, group.shape.window)
        keys = self.encoder_keys(sequence) if group.shape.of_encoder else sequence.page_keys[first:reused]
        found = [page for key in keys if (page := group.pool.find(key)) is not None]
        return [NO_PAGE] * first + found if len(found) == len(keys) else []

    def _wanted(self, group: _Group, sequence: Sequence, computed: int) -> int:
        """How long the page table must be for the next step. Without a window, all known tokens get their pages."""
        if group.shape.of_encoder:
            return pages_for(len(sequence.encoder_tokens))
        return pages_for(min(sequence.length, computed + self._step_tokens) if group.shape.window else sequence.length)


def _ending_the_prompt(sequence: Sequence, window: int | None) -> range:
    """The pages from which a retry or a chat's next turn resumes, even if it differs in the prompt's last tokens."""
    end = sequence.prompt_length
    return range(first_page_seen(max(0, end - 2 * PAGE_TOKENS), window), pages_for(end))


def _setting(sequence: Sequence) -> bytes:
    """All that a sequence's state depends on, beside its own tokens, and who may share it."""
    request = sequence.request
    salt = hashlib.sha256(request.cache_salt.encode(errors="surrogatepass")).digest()
    of_fixed_size = bytes([sequence.is_long]) + request.adapter.to_bytes(8) + salt
    return hashlib.sha256(of_fixed_size + sequence.encoder_tokens.tobytes()).digest()
