"""The kinds of warpgroup that multiply on Hopper."""

import enum

WIDEST_WGMMA = 256


class Consumer(enum.StrEnum):
    """The consumer that multiplies a problem. The values name the templates in block/sm90/."""

    PLAIN = "WgmmaConsumer"
    PROMOTING = "PromotingConsumer"
    REGISTERS = "RegisterConsumer"
    MMA = "MmaConsumer"
