"""What the scheduler knows of one generation."""

import hashlib
from array import array
from dataclasses import dataclass, field

from tokenwire_workers.batch import PAGE, PlacedImage


@dataclass(eq=False)
class Sequence:
    """A generation's tokens, and how far the KV cache has got with them."""

    tokens: list[int]
    tenant: str = ""  # prefixes are shared within a tenant only
    owner: str = ""  # the tenant itself, or one of its end users
    scoring: bool = False  # needs logits at every position, so it can reuse nothing
    images: tuple[PlacedImage, ...] = ()
    computed: int = 0  # tokens whose keys and values are in the cache
    reused: int | None = None  # how many of them were there when it was first admitted
    long: bool = False  # it is past the back end's `rope_switch`
    pages: list[int] = field(default_factory=list)
    recent: dict[int, int] = field(default_factory=dict)  # see `Chunk`
    checkpoints: tuple[int, ...] = ()  # lengths in pages, from which a later prompt may go on
    block_hashes: list[bytes] = field(default_factory=list)

    @property
    def decoding(self) -> bool:
        return 0 < self.computed == len(self.tokens) - 1

    @property
    def uncomputed(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def images_ahead(self) -> list[PlacedImage]:
        return [image for image in self.images if image.end > self.computed]

    def chunk_end(self, wanted: int) -> int:
        """Before an image that has yet to be encoded, and not inside one that can't be cut."""
        for image in self.images_ahead:
            if image.start < wanted and image.features is None:
                return max(image.start, self.computed)
            if image.start < wanted < image.end and image.tokens.both_ways:
                return image.end
        return wanted

    def block_hash(self, index: int) -> bytes:
        for page in range(len(self.block_hashes), index + 1):
            before = self.block_hashes[-1] if page else bytes([self.long]) + self.tenant.encode()
            tokens = array("q", self.tokens[page * PAGE : (page + 1) * PAGE])
            digest = hashlib.sha256(before + tokens.tobytes())
            for image in self.images:  # all have the same placeholders
                if image.start // PAGE == page:
                    digest.update(f"{image.start}:{image.digest}".encode())
            self.block_hashes.append(digest.digest())
        return self.block_hashes[index]
