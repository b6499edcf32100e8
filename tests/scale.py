"""How much the tests try: JAXGEMM_TEST_SCALE."""

import math
import os

SCALE = float(os.environ.get("JAXGEMM_TEST_SCALE", "1"))


def thinned(items, one_in):
    """An evenly spaced share of the items, which grows with the scale until it is all of them."""
    count = min(math.ceil(len(items) * SCALE / one_in), len(items))
    return [items[i * len(items) // count] for i in range(count)]
