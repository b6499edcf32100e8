"""How much the tests try: JAXGEMM_TEST_SCALE."""

import math
import os

_ASKED = float(os.environ.get("JAXGEMM_TEST_SCALE", "1"))
SCALE = max(_ASKED, 1)
SHARE = min(_ASKED, 1)  # Of the cases of each test: see conftest.py.


def thinned(items, one_in):
    """An evenly spaced share of the items, which grows with the scale until it is all of them."""
    count = min(math.ceil(len(items) * SCALE / one_in), len(items))
    return [items[i * len(items) // count] for i in range(count)]
