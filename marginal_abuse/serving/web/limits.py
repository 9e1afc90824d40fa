"""What a server takes, and how it says no."""

import math
from dataclasses import asdict, dataclass

from marginal_abuse.errors import UserError


@dataclass(frozen=True)
class Limits:
    """The most that a server accepts. Together they bound its memory and its time to stop.

    Attributes:
        max_body_bytes: The largest request body, in bytes.
        max_texts: The most texts in one request.
        max_characters: The most characters in one text, or in one cell of its context.
        max_queue: The most texts that may wait for the model. Further requests get 429.
        timeout: The most seconds that a request may take to arrive and to be scored.
    """

    max_body_bytes: int = 2**20
    max_texts: int = 256
    max_characters: int = 20_480
    max_queue: int = 1024
    timeout: float = 30.0

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            if not 0 < value < math.inf:
                raise UserError(f"{name} must be a number above 0, not {value}.")


class Refusal(Exception):
    """A request that gets an error. Each API words the reply in its own shape.

    Attributes:
        status: The HTTP status.
        message: What the caller should change. It never quotes a text.
        code: A name for the cause, for programs.
    """

    def __init__(self, status: int, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.message, self.code = status, message, code
