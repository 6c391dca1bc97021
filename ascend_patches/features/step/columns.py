"""The columns of the fp32 table in which the kernels find all about a row. A step fills it anew."""

FIRST, SECOND = 0, 1  # its two random numbers
TEMPERATURE = 2  # 0 for a greedy row
TOP_K, TOP_P = 3, 4
MARGIN = 5  # how far min-p lets a logit fall under the best one; negative
SOURCE = 6  # its row among the edited logits, or -1
SCORED = 7  # 1 if its request wants logprobs
SLOT = 8  # its row in V2's tables of penalties, or -1
REPETITION, FREQUENCY, PRESENCE = 9, 10, 11
DEPTH = 12  # how many draft tokens it follows
DRAFT = 13  # the draft token that it decides on, or -1
BEST = 14  # its best logit, written as it is drawn
WIDTH = 16

GREEDY_BELOW = 1e-5
