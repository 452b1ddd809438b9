"""Addresses in object stores, which may carry credentials."""

import re
from dataclasses import dataclass, field
from urllib.parse import parse_qsl, unquote

SCHEMES = {"s3": "s3", "s3a": "s3", "gs": "gs", "gcs": "gs", "abfs": "abfs", "abfss": "abfs"}
# A secret key may hold a slash, and no bucket's name holds a colon. A `?` without a key after it is a glob's.
_LOGIN, _QUERY = r"(?P<user>[^/:@\s]*):(?P<secret>\S*?)@", r"\?(?P<query>\w+=.*)"
_ADDRESS = re.compile(rf"(?P<scheme>\w+)://(?:{_LOGIN})?(?P<bucket>[^/?]*)(?P<key>.*?)(?:{_QUERY})?", re.DOTALL)


@dataclass(frozen=True)
class Address:
    """As text it has neither its login nor its query, so it may be stored and shown."""

    scheme: str
    bucket: str
    key: str
    login: tuple[str, str] | None = field(repr=False)
    query: str = field(repr=False)

    @classmethod
    def parse(cls, location: str) -> "Address | None":
        """None for a local path."""
        if not (parts := _ADDRESS.fullmatch(location)):
            return None
        login = None if parts["user"] is None else (unquote(parts["user"]), unquote(parts["secret"]))
        scheme = parts["scheme"].lower()
        return cls(SCHEMES.get(scheme, scheme), parts["bucket"], parts["key"].strip("/"), login, parts["query"] or "")

    @property
    def root(self) -> str:
        return f"{self.scheme}://{self.bucket}"

    @property
    def has_credentials(self) -> bool:
        return bool(self.login or (self.scheme == "abfs" and self.query))

    @property
    def parameters(self) -> dict[str, str]:
        return dict(parse_qsl(self.query))

    def __str__(self) -> str:
        return f"{self.root}/{self.key}" if self.key else self.root


def without_credentials(text: str) -> str:
    """Any text, less the logins and queries of the addresses in it."""
    return re.sub(r"(://[^\s?]*)\?\w+=[^\s'\"]*", r"\1", re.sub(f"://{_LOGIN}", "://", text))
