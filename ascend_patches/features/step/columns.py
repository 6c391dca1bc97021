"""The columns of the table that gives each row's options to both back ends, in fp32."""

SCALE = 0  # 1 / temperature
TOP_K = 1
TOP_P = 2
MARGIN = 3  # how far min-p lets a logit fall under the best one; negative

OPERATION = "step"
# The most candidates a row that the kernels hold.
KERNEL_WIDTH = 256
# A row with no top-k is drawn from in blocks of this many tokens.
WIDE_BLOCK = 512
# Top-p adds probabilities as integers with this sum, since their order then makes no difference.
WHOLE = 1 << 30
