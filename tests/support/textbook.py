"""For tests whose sums are worked out with the ZeRO paper's accounting, or in live tensors."""

import liverange as lr

TENSORS_ONLY = {"allocator": "none", "overhead": 0}


def train(model, **options):
    return lr.train(model, **{"framework": "textbook"} | options)


def fit(model, **options):
    return lr.fit(model, **{"framework": "textbook"} | options)
