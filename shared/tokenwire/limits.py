"""Fixed limits on what a client may send. docs/access.md lists them."""

REQUEST_BYTES = 32 * 2**20  # a body or a frame
MESSAGE_BYTES = 8 * 2**20  # of those, all but images and other binary files
IMAGES = 100
IMAGE_PIXELS = 64 * 10**6
CALL_BYTES = 32 * 2**20  # a request times its choices, each of which Redis keeps a copy for
JSON_DEPTH = 64
JSON_VALUES = 50_000  # not counting a prompt's token ids, which cost little to check
JSON_PUNCTUATION = 1_100_000  # room for a prompt of a million token ids
MESSAGES = 4096
STOP_STRINGS = 256
STOP_LENGTH = 1024
SCHEMA_BYTES = 256 * 2**10
TOOLS = 256
LOGIT_BIASES = 4096
TOP_LOGPROBS = 20
PROMPT_SCORES = 1_000_000  # an echoed prompt's tokens, and the alternatives to each
FREE_TOP_LOGPROBS = 5  # with no more than these, a prompt of any length is scored
CHOICES = 128
CHOICE_IMAGES = 512  # a call's choices times its images
PAGE = 100  # generations in one page of a list
GENERATIONS_PER_SOCKET = 1024
TIMEOUT_SECONDS = 7 * 24 * 3600
