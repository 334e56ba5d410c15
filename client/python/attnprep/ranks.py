"""Keeps the caches of an engine's ranks in step."""

from collections.abc import Sequence

from attnprep.sequences import Sequences


def recover_ranks(ranks: Sequence[Sequences]) -> dict[bytes, int]:
    """Drops all uncommitted steps, and takes each sequence to the longest length that all hold.

    A sequence that some rank lacks is released on the others, and so is one that is offloaded
    unless all ranks have it at one length.

    Returns:
        The length of each sequence that is left, by key.
    """
    for rank in ranks:
        rank.recover()
    any_length = len(ranks[0].status().pools) == 1  # No window or state is kept.
    held = [{sequence.key: sequence for sequence in rank.all()} for rank in ranks]
    lengths = {}
    for key in set[bytes]().union(*held):
        found = [(rank, own[key]) for rank, own in zip(ranks, held, strict=True) if key in own]
        points = [{0, s.length, s.previous_length, *s.checkpoints} for _, s in found]
        shortest = min(s.length for _, s in found)
        length = shortest if any_length else max(set.intersection(*points))
        longer = [(rank, s) for rank, s in found if s.length > length]
        if len(found) < len(ranks) or any(s.offloaded or s.arriving for _, s in longer):
            for rank, sequence in found:
                rank.release(sequence.id)
            continue
        for rank, sequence in longer:
            rank.truncate(sequence.id, length)
        lengths[key] = length
    return lengths
