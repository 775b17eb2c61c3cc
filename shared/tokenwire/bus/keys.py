"""Every Redis key and channel. The scripts get their names from here too.

A generation's keys end in its *address*: its owner's tag, a dot and its id.
"""

import hashlib

VERSION = "tw1:"

RECORD = VERSION + "record:"  # + address; hash
LOG = VERSION + "log:"  # + address; stream of events, with entry ids "<seq>-<stamp>"
CHANNEL = VERSION + "events:"  # + address; pub/sub, "<entry id> <type> <event>"
STOP = VERSION + "stop:"  # + address; exists once a stop was asked for
END_THINKING = VERSION + "end_thinking:"  # + address; exists once that was asked for
GATE = VERSION + "gate:"  # + address; the fence that may append without a look at the record
GROUP = VERSION + "group:"  # + address; how many generations "<id>-<index>" share this id
QUEUE = VERSION + "queue:"  # + lane; the addresses that wait for a slot
FIRST = VERSION + "first:"  # + lane; those that get the next slot that suits them
# A tag is that of a key or of an owner, or empty for the whole lane.
SHARE = VERSION + "share:"  # + tag, a colon and the lane; hash: tokens served, weight
LINE = VERSION + "line:"  # + the same; its addresses that wait for their turn, by rank and age
HOLDS = VERSION + "holds:"  # + the same; its addresses that have a slot, by since when
TURNS = VERSION + "turns:"  # + the same; the tags under it that wait, by whose turn it is
HOLDERS = VERSION + "holders:"  # + the same; the tags under it, by slots for their weight
PREFIX = VERSION + "prefix:"  # + hint; the id of the worker that had it last, and its uses
OPEN = VERSION + "open:"  # + owner's tag; its queued and running addresses, by their deadline
RATE = VERSION + "rate:"  # + owner's tag; when its requests so far will have been paid for
DUE = VERSION + "due"  # addresses with a slot, or owed the next, by when the sweep must look
WAITS = VERSION + "waits"  # the same for those that are paused, or wait in a line
BYTES = VERSION + "bytes"  # hash of the bytes held, by item, by tag, and in all
ITEMS = VERSION + "items"  # the items that BYTES counts, by when they expire
SEGMENTS = VERSION + "segments:"  # + owner's tag; hash of its stored conversations' messages
IMAGE = (
    VERSION + "image:"
)  # + key's tag and digest; hash of its bytes, and the item that counts them
IMAGE_USERS = VERSION + "image_users:"  # + the same; the addresses that name it, by their expiry
UNFINISHED = VERSION + "unfinished"  # "<state> <address>" of every job that has not ended
CONTEXTS = VERSION + "contexts:"  # + lane; the ids of its workers, the largest context first
SWEEP = VERSION + "sweep"  # when the sweep last ran, and the end of the leases' grace
WORKERS = VERSION + "workers"  # worker ids by the end of their heartbeat
WORKER = VERSION + "worker:"  # + worker id; JSON
MEMBER = VERSION + "member:"  # + worker id; hash of what placement knows of it
SLOTS = VERSION + "slots:"  # + worker id; the addresses that run on it, or are reserved for it
LOAD = VERSION + "load:"  # + lane; the ids of the workers that take work, by their load
LANES = VERSION + "lanes"  # lanes by the end of their last heartbeat
METRICS = VERSION + "metrics"  # hash of counters, by "<name> <label> <model>"
LIST = VERSION + "list:"  # + owner's tag; its generations, in the order of their acceptance
EXPIRY = VERSION + "expiry:"  # + owner's tag; the same entries, by when their records expire
USAGE = VERSION + "usage:"  # + day since 1970; hash of sums, by row: [key, subject, model] as JSON
ROWS = VERSION + "rows:"  # + day; that day's rows of usage, in order
SPENT = VERSION + "spent:"  # + day; hash of tokens, by a key's or an end user's tag
TOTALS = VERSION + "totals"  # hash of counters, by [metric, key, labels...] as JSON
WEBHOOKS = VERSION + "webhooks:"  # + key's tag; its pending webhooks, by their next try
WEBHOOK = VERSION + "webhook:"  # + address, time of acceptance and kind; hash
SPANS = VERSION + "spans"  # list of the waits and attempts that no worker can export, as JSON
CHOSEN = VERSION + "chosen:"  # + address, a space and the model; the cell that is to create it
RETIRED = VERSION + "retired"  # hash; exists once this cell takes no new work. See moving.py
MOVED = VERSION + "moved:"  # + a retirement's id; the number of its last batch that came here
CELERY = VERSION + "celery:"  # the prefix of kombu's own keys
TASKS = CELERY + "worker:"  # + worker id; its Celery queue


_TAG = 16


def address(owner: str, generation_id: str) -> str:
    """Owners never meet: the same id of two owners is two addresses.

    An owner is a key's name, followed for an end user by a colon and the token's subject.
    """
    return f"{tag(owner.partition(':')[0])}{tag(owner)}.{generation_id}"


def channels(database: int) -> str:
    """Pub/sub ignores the database, so a channel's name has to hold it."""
    return f"{CHANNEL}{database}:" if database else CHANNEL


def id_of(address: str) -> str:
    return address.partition(".")[2]


def tenant_of(address: str) -> str:
    """The same for all owners under one key's name."""
    return address[:_TAG]


def owner_of(address: str) -> str:
    return address.partition(".")[0]


def tag(name: str) -> str:
    return hashlib.sha256(name.encode()).hexdigest()[:_TAG]
