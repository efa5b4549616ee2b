"""Seeded requests for an allocator. The benchmark gives the same ones to the real allocator."""

import random


def random_requests(seed, count=400):
    """Sizes from bytes to 200 MiB, many of them repeated, on up to three streams."""
    rng = random.Random(seed)
    streams = rng.choice((1, 1, 3))
    usual = [int(2 ** rng.uniform(6, 27.6)) for _ in range(12)]
    usual += [2**20, 2**20 + 1, 10 * 2**20, 10 * 2**20 - 512]  # At the edges of the rules.
    requests, held = [], []
    for slot in range(count):
        if held and rng.random() < 0.42:
            requests.append((held.pop(rng.randrange(len(held))), 0, 0))
        elif rng.random() < 0.01:
            requests.append((-1, 0, 0))
        else:
            size = rng.choice(usual) if rng.random() < 0.6 else int(2 ** rng.uniform(6, 27.6))
            requests.append((slot, size, rng.randrange(streams)))
            held.append(slot)
    return requests
